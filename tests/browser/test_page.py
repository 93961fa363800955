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


def test_a_prompt_stays_text_and_its_losses_are_shown(visitor):
    visitor.draw(prompt=ODD, pictures=1)
    assert visitor.pictures(1)[0].get_attribute("alt") == ODD
    assert ODD in visitor.text("#gallery .remark")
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
