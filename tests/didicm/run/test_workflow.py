import numpy as np
import pytest
import torch
from PIL import Image
from support import didicm_config, last_checkpoint, picture

from discreta import DiscretaError, didicm
from discreta.data.labelled import Labelled
from discreta.didicm.evaluation.other_data import score_other_data
from discreta.didicm.run.parts import Parts
from discreta.didicm.run.workflow import fit
from discreta.training.logs import read_rows


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.label = torch.nn.Linear(3, 2), torch.nn.Embedding(2, 2)

    def forward(self, images, label, total_noise):
        logits = (self.image(images.mean((2, 3))) + 0.1 * self.label(label)) / (
            1 + total_noise[:, None]
        )
        return logits - logits.gather(1, label[:, None])


def test_a_user_s_own_data_set_and_network_train_and_load():
    data = [(np.asarray(picture(i, channel=i % 2)), ["red", "green"][i % 2]) for i in range(20)]
    config = didicm_config("run", None, {"train.steps": 40, "optimizer.lr": 0.05})
    run = didicm.train(config, train_data=data, network=Tiny())
    assert didicm.Classifier.load(run, network=Tiny()).predict([x for x, _ in data[:2]]) == [
        "red",
        "green",
    ]
    with pytest.raises(DiscretaError, match="pass network="):
        didicm.Classifier.load(run)


def own_network_run(name, network):
    data = [(np.asarray(picture(i, channel=i % 2)), i % 2) for i in range(20)]
    given = {"train": Labelled.from_dataset(data)}
    return fit(didicm_config(name, None), given, Parts(network))[0]


def test_a_network_that_is_new_reused_or_loaded_into_trains_alike():
    network = Tiny()
    before = network.image.weight.clone()
    first = own_network_run("first", network)
    didicm.Classifier.load(first, network=network)
    assert torch.equal(network.image.weight, before)
    for run in (own_network_run("reused", network), own_network_run("new", Tiny())):
        torch.testing.assert_close(
            last_checkpoint(run).weights, last_checkpoint(first).weights, rtol=0, atol=0
        )


def test_a_run_and_its_model_refuse_a_network_with_another_activation():
    def network(activation):
        built = Tiny()
        built.image = torch.nn.Sequential(built.image, activation())
        return built

    run = own_network_run("run", network(torch.nn.ReLU))
    assert own_network_run("run", network(torch.nn.ReLU)) == run
    with pytest.raises(DiscretaError, match="cannot resume"):
        own_network_run("run", network(torch.nn.Tanh))
    with pytest.raises(DiscretaError, match="other layers"):
        didicm.Classifier.load(run, network=network(torch.nn.Tanh))


def test_eval_leaves_out_the_files_that_a_python_data_set_trained_on(classes):
    files = sorted(classes.glob("*/*.png"))
    data = Labelled.from_dataset([(Image.open(file).copy(), file.parent.name) for file in files])
    run, _ = fit(didicm_config("run", None), {"train": data})
    scored = score_other_data(didicm.Classifier.load(run), run, str(classes))
    assert (len(scored.parts[0]), scored.left_out) == (6, 54)


def losses(name, data, keys):
    """Return each step's loss. 48 images train, so an epoch has four steps."""
    common = {"train.steps": 8, "train.batch_size": 12, "train.log_every": 1}
    run, _ = fit(didicm_config(name, data, {**common, **keys}))
    return [row["loss"] for row in read_rows(run)]


@pytest.mark.parametrize(
    "keys",
    [
        {"model.dropout": 0},
        {"diffusion.label_mix": 0},
        {"model.objective": "cross_entropy", "model.dropout": 0.5},
    ],
    ids=["importance sampling ends", "dropout begins", "the baseline's dropout begins"],
)
def test_training_changes_exactly_when_the_early_epochs_end(classes, keys):
    short, long = (losses(f"run{n}", classes, {**keys, "train.early_epochs": n}) for n in (1, 2))
    assert short[:4] == long[:4]
    assert short[4] != long[4]


def test_the_paper_s_model_has_no_early_epochs_and_refuses_dropout(classes):
    paper = {"model.conditioning": "all"}
    short, long = (losses(f"run{n}", classes, {**paper, "train.early_epochs": n}) for n in (1, 2))
    assert short == long
    with pytest.raises(DiscretaError, match=r"model\.dropout needs DiDiCM's head"):
        losses("refused", classes, {**paper, "model.dropout": 0.1})
