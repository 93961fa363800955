"""The page without a browser. `tests/browser` has it with one."""

import math
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from huggingface_hub import constants
from support import aquarius_config

from discreta.aquarius import AquariusPipeline
from discreta.aquarius.config import TextSection
from discreta.aquarius.encoders.seeded import write_seeded_encoder
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.encoders.text import TextEncoder
from discreta.aquarius.evaluation.evaluate import own_prompts
from discreta.aquarius.run.workflow import fit
from discreta.aquarius.serving.gallery import StopDrawing, galleries
from discreta.aquarius.serving.painters import open_painter
from discreta.aquarius.serving.presses import Press, Presses
from discreta.aquarius.serving.studio import Studio
from discreta.hub import offline_if_possible


@pytest.fixture(scope="module")
def studio(aquarius_run):
    return Studio(open_painter(aquarius_run, "dense", "cpu"))


def form(studio, **fields):
    return studio.first_form | {"prompt": "a", "seed": "0", "count": 1, **fields}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": "a" * 2001}, "2,001 characters"),
        ({"prompt": "caf\udce9"}, "not UTF-8"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"guidance": math.nan}, "guidance must be a number"),
        ({"guidance": 1, "negative_prompt": "a"}, "needs a guidance above 1"),
        ({"seed": "-1"}, "seed must be"),
        ({"seed": str(2**32 + 7)}, "to draw what that seed drew, use 7"),
        ({"seed": str(2**32 - 1), "count": 2}, "would pass the last seed"),
        ({"width": 4000}, "width must be a whole number from 2 to 128"),
        ({"height": 7}, "multiples of 2"),
        ({"count": None}, "pictures must be a whole number from 1 to 16, and is empty"),
    ],
)
def test_a_bad_value_gives_a_message_and_leaves_the_pictures(studio, fields, message):
    (shown,) = galleries(studio, form(studio, **fields), pytest.fail)
    assert message in shown.notices
    assert shown.pictures is None


@pytest.mark.parametrize(("last", "message"), [(0, "before any"), (7, "after 1 of 3 pictures")])
def test_after_a_stop_the_network_takes_no_further_step(studio, last, message):
    def report(done, _):
        if done == last:
            raise StopDrawing

    calls = []
    with studio.painter.denoiser.conv_in.register_forward_hook(lambda *_: calls.append(1)):
        *_, shown = galleries(studio, form(studio, steps=5, count=3), report)
    assert len(calls) == last
    assert message in shown.notices
    assert shown.pictures is None


def test_a_stop_that_arrives_after_the_draw_that_followed_it_stops_nothing():
    presses = Presses()
    for press in (Press(1), Press(3), Press(2, is_stop=True)):
        presses.add("one", press)
    presses.add("another", Press(9, is_stop=True))
    assert presses.newest("one") == Press(3)


def test_a_size_that_the_model_never_learned_is_pointed_out(studio):
    assert studio.accept(form(studio)).remarks == []
    (remark,) = studio.accept(form(studio, width=12)).remarks
    assert "at 8 × 8 px, and may draw badly at 12 × 8" in remark


def test_visitors_in_step_with_each_other_get_their_own_pictures_and_warnings(studio):
    def visit(fields, report):
        order = studio.accept(form(studio, count=2, **fields))
        return list(studio.draw(order, report)), order.remarks

    visits, together = (
        [{"prompt": "zebra"}, {"prompt": "a 01", "seed": "9"}],
        Barrier(2, timeout=60),
    )
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda fields: visit(fields, lambda *_: together.wait()), visits))
    assert found == [visit(fields, lambda *_: None) for fields in visits]
    assert [len(remarks) for _, remarks in found] == [1, 0]


def test_an_empty_seed_is_new_each_time(studio):
    assert len({studio.accept(form(studio, seed="")).seeds for _ in range(5)}) > 1


def test_the_examples_are_captions_of_the_run_while_its_data_is_there(captioned):
    run = fit(aquarius_config("run", shutil.copytree(captioned, "data"), {"train.steps": 1}))[0]
    pipeline = AquariusPipeline.from_pretrained(run, "dense")
    assert [prompt[-4:] for prompt in own_prompts(pipeline.encoders.training)] == ["café"] * 2
    shutil.rmtree("data")
    assert own_prompts(pipeline.encoders.training) == []


def test_serve_without_gradio_says_what_to_install(aquarius_run, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    status, _, error = cli("aquarius", "serve", aquarius_run)
    assert status == 2
    assert "[ui]" in error


def test_the_hub_is_looked_up_only_for_an_encoder_that_is_not_cached_whole(tmp_path, monkeypatch):
    class LookedUp(BaseException):
        pass

    def look_up(*_, **__):
        raise LookedUp

    def load():
        source = Source.find("text encoder", "someone/tiny", commit)
        return TextEncoder(source, TextSection(), torch.device("cpu"))(["a word"])

    cached = tmp_path / "models--someone--tiny" / "snapshots" / (commit := "1" * 40)
    write_seeded_encoder(cached, ["a word"], 0)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert offline_if_possible(load)[1].sum() == 2
    for file in cached.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(LookedUp):
        offline_if_possible(load)
