"""The report's controls, from a file on disk, through to a second fit."""

import base64
import csv
import io
from pathlib import Path

import pytest
import torch
import transformers
from selenium.webdriver import Keys
from support import picture, write_classes

from discreta import didicm
from discreta.didicm.evaluation.audit import Audit
from discreta.didicm.evaluation.review_page import review_parts
from discreta.report import write_report

NAMES = ["=A1", "01", '<img src=x onerror="alert(1)">']
WRONG = [f"=A1/wrong{i}.png" for i in range(5)]


@pytest.fixture
def config():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, image_size=8)).save_pretrained(
        "vit"
    )
    data = write_classes(Path("data"), NAMES, 30)
    for i, name in enumerate(WRONG):
        picture([9, i], channel=1).save(data / name)
    keys = {"model.backbone": "./vit", "data.path": data, "data.cache_dir": "cache"}
    return didicm.Config.load("photos").updated({**keys, "output_dir": "run", "device": "cpu"})


@pytest.fixture
def user(browsers):
    browsers[0].driver.get("about:blank")
    browsers[0].driver.get_log("browser")
    browsers[0].requests()
    return browsers[0]


def card(user, name):
    return user.all(f"article[data-path='{name}']")[0]


def click(user, name, choice):
    card(user, name).find_element("css selector", f"[data-choice={choice}]").click()


def press(user, *keys):
    for key in keys:
        user.driver.switch_to.active_element.send_keys(key)


def downloaded(user):
    user.press("Download CSV")
    user.wait((file := user.downloads / "corrections.csv").exists)
    text = file.read_text("utf-8-sig")
    Path("corrections.csv").write_bytes(file.read_bytes())
    file.unlink()
    return {row["path"]: row["correct_label"] for row in csv.DictReader(io.StringIO(text))}


def test_decisions_outlive_a_reload_and_reach_the_next_fit_and_its_file(user, config):
    page = (didicm.train(config) / "report" / "report.html").resolve().as_uri()
    user.driver.get(page)
    first, second, third, fourth, fifth = (
        each.get_attribute("data-path") for each in user.all("article")
    )
    click(user, first, "change")
    click(user, fifth, "drop")
    user.press("Undo")
    press(user, *[Keys.LEFT] * 3, "k", "d", "o", "nonsense", Keys.ENTER)
    assert "3 of 5 decided" in user.text("#tally")
    press(user, Keys.ESCAPE, "o", "<IMG", Keys.ENTER, "d")
    user.driver.refresh()
    assert user.text("#tally") == "5 of 5 decided: 1 kept, 2 changed, 2 dropped"
    card(user, first).send_keys(Keys.CONTROL, "z")
    decisions = {first: "01", second: "'=A1", third: "(drop)", fourth: NAMES[2]}
    decisions = {f"'{path}": label for path, label in decisions.items()}
    assert downloaded(user) == decisions

    run = didicm.train(config, overrides={"data.corrections": "corrections.csv"})
    assert [Path(s["path"]).name for s in didicm.audit(run).suspects] == [Path(fifth).name]
    assert [entry["count"] for entry in run.metrics["per_class"]] == [31, 31, 32]
    user.driver.get(page)
    assert "1 confirmed, 2 changed, 1 dropped" in user.text("body")
    click(user, fifth, "change")
    assert downloaded(user) == decisions | {f"'{fifth}": "01"}
    assert user.driver.get_log("browser") == []
    assert {url for url in user.requests() if not url.startswith(("data:", "blob:"))} == {page}


def test_thousands_of_suspects_come_a_page_at_a_time_and_fit_a_phone(user):
    picture(0, (160, 120)).save(out := io.BytesIO(), "JPEG")
    label = "a_long_name_of_a_class_" * 3
    paths = [f"{label}/{i}.png" for i in range(2000)]
    suspects = [
        {"path": path, "split": "train", "label": label, "suggested": "</script>", "score": 0.9}
        for path in paths
    ]
    pictures = dict.fromkeys(paths, base64.b64encode(out.getvalue()).decode())
    audit = Audit(
        9000, True, "", 2000, suspects, True, [], pictures, {path: path for path in paths}
    )
    write_report(Path("many.html"), "Many", review_parts(audit, [label, "</script>"]))
    with user.on_a_phone():
        user.driver.get(Path("many.html").resolve().as_uri())
        assert len(user.all("article:not([hidden])")) == 24
        assert user.driver.execute_script("return document.documentElement.scrollWidth") <= 360
        card(user, paths[23]).send_keys("c")
        press(user, "d")
        assert user.text("#page") == "2 / 84"
        user.press("›")
        click(user, paths[48], "keep")
        assert downloaded(user) == {paths[23]: "</script>", paths[24]: "(drop)", paths[48]: label}
