import shutil
from pathlib import Path

import pytest
from support import aquarius_config, didicm_config, last_checkpoint

from discreta import Callback, DiscretaError, EarlyStopping, aquarius, didicm

OFTEN = {"train.log_every": 1, "train.eval_every": 2}


class Recorder(Callback):
    def __init__(self, stop_at=None):
        self.rows = []
        self.stop_at = stop_at

    def on_start(self, run, config, history):
        self.config, self.history = config, history

    def on_log(self, row):
        self.rows.append(dict(row))
        self.should_stop = row["step"] == self.stop_at
        row.clear()  # which must not reach the run

    def on_end(self, run, metrics):
        self.metrics = metrics


@pytest.mark.parametrize(
    ("model", "config"), [(didicm, didicm_config), (aquarius, aquarius_config)]
)
def test_callbacks_see_each_row_once_and_can_end_a_run_that_then_resumes(model, config, classes):
    first, second = Recorder(stop_at=1), Recorder()
    run = model.train(config("run", classes), overrides=OFTEN, callbacks=[first])
    assert first.rows == run.history
    assert [row["step"] for row in first.rows] == [1, 2]
    assert first.metrics == run.metrics
    assert first.config["train.eval_every"] == 2
    assert "&lt;!doctype html&gt;" in run._repr_html_()

    model.train(config("run", classes), callbacks=[second])
    assert second.history == first.rows
    assert first.rows + second.rows == run.history
    assert last_checkpoint(run).step == 4


def test_early_stopping_ends_a_run_and_a_second_start_trains_no_further(classes):
    overrides = ["train.steps=50", "train.eval_every=1", "optimizer.lr=1e-12"]
    for _ in range(2):
        stopping = EarlyStopping("lr", patience=2, mode="max")
        run = didicm.train(didicm_config("run", classes), overrides=overrides, callbacks=[stopping])
        rates = [row["lr"] for row in run.history]
        assert len(rates) == rates.index(max(rates)) + 3 < 50
    shutil.rmtree(run)
    with pytest.raises(DiscretaError, match="the log has no val_acc"):
        didicm.train(didicm_config("run", classes), callbacks=[EarlyStopping("val_acc")])


@pytest.mark.parametrize("callbacks", [[print], [Callback], Callback()])
def test_what_is_no_list_of_callbacks_is_refused_before_any_work(callbacks, classes):
    with pytest.raises(DiscretaError, match=r"instances of discreta\.Callback"):
        didicm.train(didicm_config("run", classes), callbacks=callbacks)
    assert not Path("run").exists()
