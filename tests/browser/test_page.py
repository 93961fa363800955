import base64
import io
import json
import re
import signal
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from PIL import Image
from support import seeded

from discreta.aquarius import AquariusPipeline
from discreta.report import Part, Result, write_report

ODD = '<b>x</b> ${1+1} {{value}} @children "'


@pytest.fixture(scope="module")
def pipeline(aquarius_run):
    return AquariusPipeline.from_pretrained(aquarius_run)


def shown(element):
    return Image.open(io.BytesIO(base64.b64decode(element.get_attribute("src").split(",")[1])))


def test_a_download_is_the_pipeline_s_picture_for_every_field(visitor, pipeline):
    sizes = {"width": 12, "height": 16}
    fields = {"negative_prompt": "a photo", "steps": 3, "guidance": 2.5, **sizes}
    visitor.draw(prompt="a 01", seed=7, pictures=2, **fields)
    visitor.pictures(2)
    assert re.search(
        rf"in [\d.]+ s · 12 × 16 px.* · {pipeline.unet.backend} backend", visitor.text("#gallery")
    )
    visitor.all("#gallery a")[1].click()
    visitor.wait((path := visitor.downloads / "008-a-01.png").exists)
    options = {"negative_prompt": "a photo", "num_inference_steps": 3, "guidance_scale": 2.5}
    expected = pipeline("a 01", generator=seeded(8), **options, **sizes).images[0]
    assert np.array_equal(Image.open(path), expected)
    record = json.loads(Image.open(path).text["discreta"])
    assert (record["prompt"], record["seed"]) == ("a 01", 8)
    assert record["settings"].items() >= (options | sizes).items()


def test_an_example_draws_with_the_defaults_and_is_enlarged_sharply(visitor):
    visitor.press(example := "a photo of a <b>x")
    visitor.wait(lambda: visitor.field("Prompt").get_attribute("value") == example)
    visitor.field("Prompt").send_keys("\n")
    first = visitor.pictures(4)[0]
    screen = Image.open(io.BytesIO(first.screenshot_as_png)).convert("RGB")
    sharp = shown(first).resize((192, 192), Image.Resampling.NEAREST)
    assert (np.array(screen)[:192, :192] == np.array(sharp)).mean() > 0.9  # the edge may be shifted


def test_a_bad_value_gets_a_message_and_the_page_goes_on(visitor):
    for fields, message in [
        ({}, "prompt is empty"),
        ({"prompt": "a", "steps": 0}, "steps must be a whole number from 1 to 1,000, and is 0"),
        ({"steps": ""}, "and is empty"),
        ({"steps": 2, "width": 9}, "multiples of 2"),
    ]:
        visitor.draw(**fields)
        visitor.wait(lambda message=message: message in visitor.text("#gallery .error"))
    visitor.draw(width=8)
    visitor.pictures(4)
    assert not visitor.all("#gallery .error")


def test_a_mistake_keeps_the_pictures_and_their_random_seeds(visitor):
    visitor.draw(prompt="a")
    visitor.pictures(4)
    before = visitor.text("#gallery .pictures")
    visitor.draw(seed=2**32 + 7)
    visitor.wait(lambda: "use 7" in visitor.text("#gallery .error"))
    assert visitor.text("#gallery .pictures") == before
    assert before.count("seed") == 4


@pytest.mark.parametrize("label", ["Seed", "Steps"])
def test_enter_in_any_field_draws(visitor, label):
    visitor.fill(prompt="a", seed=3)
    visitor.field(label).send_keys("\n")
    visitor.pictures(4)
    assert "seed 3" in visitor.text("#gallery .pictures")


def start_long_drawing(visitor):
    """Its first picture alone takes far longer than any of these tests waits."""
    visitor.draw(prompt="a", steps=1000, width=128, height=128, pictures=16)
    visitor.wait(lambda: re.search(r"Step [1-9]\d* of 16,000", visitor.text("#progress")))


def is_idle(server):
    """gradio's polling takes 5 to 8% of a core before any drawing. A drawing takes all it gets."""
    return psutil.Process(server.process.pid).cpu_percent(1) < 15


def test_stop_during_the_first_picture_says_so_and_leaves_the_server_idle(visitor, server):
    start_long_drawing(visitor)
    assert not is_idle(server)
    visitor.press("Stop")
    visitor.wait(lambda: "Stopped before any picture" in visitor.text("#gallery"))
    visitor.wait(lambda: "Step" not in visitor.text("#progress"))
    assert is_idle(server)


@pytest.mark.parametrize("buttons", [["Stop", "Draw"], ["Draw"]])
def test_a_draw_that_is_pressed_at_once_takes_the_old_one_s_place(visitor, server, buttons):
    start_long_drawing(visitor)
    visitor.fill(steps=2, width=8, height=8, pictures=2, seed=40)
    named = {button.text: button for button in visitor.all("#buttons button")}
    visitor.driver.execute_script("for (b of arguments) b.click()", *map(named.get, buttons))
    visitor.pictures(2)
    visitor.wait(lambda: is_idle(server))
    assert "seed 41" in visitor.text("#gallery .pictures")
    assert not re.search(
        "Error|Stopped|Step ", visitor.text("#gallery") + visitor.text(".toast-body")
    )


def test_closing_the_page_ends_its_drawing(visitor, server):
    first = visitor.driver.current_window_handle
    visitor.driver.switch_to.new_window()
    start_long_drawing(visitor.open(server.url))
    visitor.driver.close()
    visitor.driver.switch_to.window(first)
    assert any(is_idle(server) for _ in range(10))


def test_on_a_phone_messages_and_pictures_come_into_sight(visitor):
    def in_sight(selector):
        script = """const box = document.querySelector(arguments[0])?.getBoundingClientRect();
            return box && box.top >= 0 && box.bottom <= innerHeight && box.right <= innerWidth"""
        return visitor.driver.execute_script(script, selector)

    with visitor.on_a_phone():
        visitor.press("Draw")
        visitor.wait(lambda: in_sight("#gallery .error"))
        visitor.press("a photo of a 01")
        visitor.wait(
            lambda: visitor.field("Prompt").get_attribute("value") and in_sight("textarea")
        )
        visitor.press("Draw")
        visitor.pictures(4)
        assert in_sight("#gallery figure")
        assert in_sight("#buttons")
        assert visitor.driver.execute_script("return document.documentElement.scrollWidth") <= 360


def test_a_report_with_long_names_and_a_wide_table_fits_a_phone(browsers):
    name, visitor = "a_name_without_spaces" * 5, browsers[0]
    table = [[name, *["a heading"] * 9], [name, *range(9)]]
    parts = [Part(name, name, table, results=[Result(name, "1", name)])]
    write_report(path := Path("report.html").resolve(), name, parts, "my run", "my data")
    with visitor.on_a_phone():
        visitor.driver.get(path.as_uri())
        assert visitor.driver.execute_script("return document.documentElement.scrollWidth") <= 360
    assert re.match(r"Run: my run · Data: my data · Written: \d{4}-", visitor.text("#about"))


def test_a_prompt_stays_text_and_its_losses_are_shown(visitor):
    visitor.draw(prompt=ODD, pictures=1)
    assert visitor.pictures(1)[0].get_attribute("alt") == ODD
    assert visitor.text("#gallery .remark")
    assert not visitor.all("#gallery b")


def test_two_visitors_at_once_see_their_own_progress_and_pictures(
    visitor, browsers, server, pipeline
):
    other = browsers[1].open(server.url)
    visitor.draw(prompt="a photo", steps=200, pictures=16, seed=100)
    visitor.wait(lambda: re.search(r"Step \d+ of 3,200", visitor.text("#progress")))
    other.draw(prompt="a 01", pictures=2, seed=5)
    for seed, element in enumerate(other.pictures(2), 5):
        assert np.array_equal(shown(element), pipeline("a 01", generator=seeded(seed)).images[0])
    assert "of 3,200" in visitor.text("#progress")
    first = visitor.wait(
        lambda: shown(found[0]) if (found := visitor.all("#gallery img")) else None
    )
    visitor.press("Stop")
    expected = pipeline("a photo", num_inference_steps=200, generator=seeded(100)).images[0]
    assert np.array_equal(first, expected)
    visitor.wait(lambda: "of 3,200" not in visitor.text("#progress"))
    visitor.draw(steps=1, pictures=1)
    visitor.pictures(1)


def test_neither_the_page_nor_the_server_contacts_anything(visitor, server):
    visitor.draw(prompt="a", pictures=1)
    visitor.pictures(1)
    addresses = [urlsplit(url) for url in visitor.requests()]
    hosts = {url.netloc for url in addresses if url.scheme not in ("data", "blob")}
    assert hosts == {(own := urlsplit(server.url)).netloc}
    messages = [entry["message"] for entry in visitor.driver.get_log("browser")]
    assert [text for text in messages if "Content Security Policy" in text] == []
    assert "CONTACT" not in server.log.read_text()
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [s.laddr for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", own.port)]
    assert list(Path(server.folder).iterdir()) == [server.log]


def test_a_port_that_is_taken_exits_2(server, aquarius_run, cli):
    status, _, error = cli("aquarius", "serve", aquarius_run, "--port", urlsplit(server.url).port)
    assert status == 2
    assert "choose another with --port" in error


def test_ctrl_c_stops_the_server_in_the_middle_of_a_drawing(visitor, server):
    """This ends the server, so it comes last."""
    visitor.draw(prompt="a", steps=1000)
    visitor.wait(lambda: "of 4,000" in visitor.text("#progress"))
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(30) == 130
    assert "Traceback" not in server.log.read_text()
