"""The page of `export --web`, on a plain static host and under a sub-path."""

import json
import random
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
import transformers
from full_size import clip_text_parts
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from support import TINY_DDPM, aquarius_config, seeded
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from discreta import aquarius
from discreta.aquarius.encoders.seeded import write_seeded_encoder
from discreta.aquarius.export.draw import Model
from discreta.cli import main

ODD = '</textarea></script><img src=x onerror="alert(1)"> {{ 1 }}'
PROMPT = "a photo of a 01"
SAMPLING = {"num_inference_steps": 5, "solver": "dpmpp_2m_sde"}
AWKWARD = [
    *("", " ", "  A  Red\tBUS\n", "it's 3.14% -- isn't it?!", "snake_case x² ½ ٣٤ Ⅻ", ODD),
    *("Café cafe\u0301 İstanbul STRASSE ß ﬁ", "ΟΔΟΣ Σ οδός", "Привет, мир", "नमस्ते दुनिया"),
    *("猫の写真 𠮷野家 한국어", "ｆｕｌｌ　ｗｉｄｔｈ", "می\u200cخواهم", "👩🏽\u200d🚀 ❤️ 🇫🇷"),
    *("a\u00a0b\u2028c\x1cd\x85e", "\ufeffa \ufeff b\u200bc\u00add\x00e\ufffd", "“quoted” — dash…"),
    *(
        "[PAD] [UNK] [CLS] <|endoftext|> a",
        "constructor __proto__ toString",
        "$& $1 \\n",
        "x" * 120,
    ),
]


class Host(SimpleHTTPRequestHandler):
    """What `python -m http.server` runs. The server's `answers` stand in for some files."""

    def do_GET(self):
        answer = self.server.answers.get(self.path.rpartition("/")[2])
        if isinstance(answer, int):
            self.send_error(answer)
        elif answer:
            self.send_response(200)
            self.send_header("Content-Type", self.guess_type(self.path))
            self.end_headers()
            self.wfile.write(answer)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory, classes):
    folder = tmp_path_factory.mktemp("site")
    keys = {
        "train.steps": 10,
        "evaluation.prompts": [PROMPT, "a " * 70, ODD],
        "text.max_tokens": 32,
    }
    aquarius.train(aquarius_config(folder / "text", classes, keys))
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(**TINY_DDPM)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder / "source")
    keys = "conversion.calibration=0 conversion.samples=8 teacher.steps=1 sampling.steps=1"
    keys += " train.steps=0 evaluation.backend=dense"
    main(["aquarius", "convert", f"{folder}/source", "--out", f"{folder}/ddpm", *keys.split()])
    for name, flags in {"text": ["--guidance-scale=3"], "ddpm": []}.items():
        flags += ["--web", "--steps=5", "--solver=dpmpp_2m_sde", f"--out={folder}/www/my é/{name}"]
        main(["aquarius", "export", str(folder / name), *flags])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Host, directory=folder / "www")) as server:
        server.answers = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/my%20%C3%A9"
        yield SimpleNamespace(
            url=url, runs=folder, files=folder / "www/my é", answers=server.answers
        )
        server.shutdown()


@pytest.fixture
def page(browsers, site):
    site.answers.clear()
    return browsers[0]


def opened(page, url):
    page.driver.get(url)
    page.wait(lambda: page.text("#status") == "Ready" or page.text("#error"))
    return page


def draw(page, **values):
    for name, value in values.items():
        page.driver.execute_script(f"document.getElementById('{name}').value = arguments[0]", value)
    page.press("Draw")
    page.wait(lambda: "drawn" in page.text("#status") or page.text("#error"))
    return page.text("#error")


def dense_picture(site, name, seed):
    dense = aquarius.AquariusPipeline.from_pretrained(
        site.runs / name, "dense", dtype=torch.float32
    )
    text = {"prompt": PROMPT, "guidance_scale": 3} if name == "text" else {}
    (picture,) = dense(generator=seeded(seed), output_type="np", **SAMPLING, **text).images
    assert picture.std() > 0.05
    return picture


def saved_psnr(page, site, name, count=1):
    """Draw some pictures, save the last, and compare it with `dense`'s for its seed."""
    prompt = PROMPT if name == "text" else ""
    assert draw(page, prompt=prompt, seed=2**32 - count, count=count) == ""
    page.all("figure a")[-1].click()
    path = page.downloads / f"{2**32 - 1}-{prompt.replace(' ', '-') or 'image'}.png"
    page.wait(path.exists)
    found = np.array(Image.open(path).convert("RGB")) / 255
    path.unlink()
    return -10 * np.log10(np.square(found - dense_picture(site, name, 2**32 - 1)).mean())


@pytest.mark.parametrize("name", ["text", "ddpm"])
def test_a_saved_picture_is_dense_s_for_its_seed_and_nothing_else_is_contacted(page, site, name):
    page.requests()
    page.driver.get_log("browser")
    assert saved_psnr(opened(page, f"{site.url}/{name}/"), site, name, count=2) > 50
    assert "WebAssembly" in page.text("#detail")
    assert page.all("#prompt")[0].is_displayed() == (name == "text")
    own = (f"{site.url}/{name}/", "data:", "blob:")
    assert [url for url in page.requests() if not url.startswith(own)] == []
    # The worker's requests are not listed, but to any other host they would fail, and be logged.
    assert [line for line in page.driver.get_log("browser") if line["level"] == "SEVERE"] == []
    assert "MIT License" in (site.files / name / "page/runtime/onnxruntime.LICENSE.txt").read_text()


def test_an_unconditional_export_s_script_draws_dense_s_picture_from_the_empty_prompt(site):
    model = Model(site.files / "ddpm")
    generator = seeded()
    found = model.draw("", lambda shape: torch.randn(shape, generator=generator).numpy())
    assert found == pytest.approx(dense_picture(site, "ddpm", 0), abs=1e-3)
    with pytest.raises(ValueError, match="unconditional"):
        model.draw("a cat", None)


def test_webgpu_draws_dense_s_picture(with_webgpu, site):
    page = opened(with_webgpu, f"{site.url}/text/?device=webgpu")
    assert saved_psnr(page, site, "text") > 50
    assert "WebGPU" in page.text("#detail")


@pytest.mark.parametrize("failing", ["create: () => fail()", "create: () => ({run: fail})"])
def test_webassembly_takes_over_when_webgpu_fails(with_webgpu, page, site, failing):
    site.answers["webgpu.js"] = f"""
        export * from "./wasm.js";
        const fail = () => {{ throw new Error("the device is lost") }};
        export const InferenceSession = {{{failing}}};""".encode()
    with_webgpu.driver.execute_cdp_cmd("Network.clearBrowserCache", {})
    assert saved_psnr(opened(with_webgpu, f"{site.url}/ddpm/?device=webgpu"), site, "ddpm") > 50
    assert "WebAssembly" in with_webgpu.text("#detail")


def test_prompts_stay_text_and_a_long_one_is_refused_without_losing_the_pictures(page, site):
    opened(page, f"{site.url}/text/")
    assert [b.get_attribute("textContent") for b in page.all("#examples button")] == [PROMPT, ODD]
    page.all("#examples button")[1].click()
    page.wait(lambda: "4 of 4 drawn" in page.text("#status"))
    assert "does not know “</”, “textarea”" in page.text("#warning")
    assert page.all("canvas")[0].accessible_name.startswith(ODD)
    assert page.all("img") == []
    assert "too long: it has 33 tokens" in draw(page, prompt="a " * 33)
    assert "too long: it has 100000 characters" in draw(page, prompt="a" * 100_000)
    assert len(page.all("canvas")) == 4


def test_a_keyboard_draws_and_stops_on_a_phone(page, site):
    table = json.loads((site.files / "ddpm/sampling.json").read_text())
    site.answers["sampling.json"] = json.dumps(table | {"steps": table["steps"] * 4000}).encode()

    def press(*keys):
        ActionChains(page.driver).send_keys(*keys).perform()

    with page.on_a_phone():
        opened(page, f"{site.url}/ddpm/")
        press(Keys.TAB, "7", Keys.ENTER)
        page.wait(lambda: "of 20000" in page.text("#detail"))
        assert page.text("figcaption").splitlines() == [f"Seed {seed}" for seed in range(7, 11)]
        assert page.all("canvas")[0].size["width"] == 8 * (page.all("canvas")[0].size["width"] // 8)
        assert page.all("canvas")[0].value_of_css_property("image-rendering") == "pixelated"
        assert page.driver.execute_script("return document.body.scrollWidth") <= 360
        press(Keys.TAB, Keys.TAB, Keys.TAB, Keys.SPACE)
        assert (page.text("#status"), page.all("figure")) == ("Stopped", [])
        page.press("Draw")
        page.wait(lambda: "step" in page.text("#detail"))
        press(Keys.ESCAPE)
        assert (page.text("#status"), page.text("#error")) == ("Stopped", "")


@pytest.mark.parametrize(
    ("file", "answer", "message"),
    [
        ("unet.onnx", 404, "Could not download unet.onnx (status 404)"),
        ("unet.onnx", b"version https://git-lfs", "the host sent 23 of"),
        ("wasm.js", 503, "Could not download page/runtime/wasm.js"),
        ("model.js", 404, "a script could not be downloaded"),
        ("wasm.wasm", bytes(2**24), "This browser cannot run the model"),
    ],
    ids=["missing", "pointer", "runtime", "script", "unfit"],
)
def test_a_failure_is_told_on_the_page_and_draw_tries_again(page, site, file, answer, message):
    page.driver.execute_cdp_cmd("Network.clearBrowserCache", {})
    site.answers[file] = answer
    assert message in opened(page, f"{site.url}/ddpm/").text("#error")
    site.answers.clear()
    assert draw(page, count=1) == ""


def test_a_page_that_is_opened_as_a_file_says_how_to_serve_it(page, site):
    page.driver.get((site.files / "ddpm/index.html").as_uri())
    page.wait(lambda: "python -m http.server" in page.text("#unstarted"))


def learned(theirs):
    return theirs.train_new_from_iterator(AWKWARD[:-1] * 2, 600).backend_tokenizer


def tokenizers():
    write_seeded_encoder(Path("seeded"), AWKWARD[::2], 0)
    yield Tokenizer.from_file("seeded/tokenizer.json")
    yield learned(transformers.BertTokenizer())
    yield learned(transformers.Qwen3_5Tokenizer())
    yield learned(clip_text_parts(8, 8)[1])
    smol = Tokenizer(models.BPE())  # as SmolLM2's
    stages = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    smol.pre_tokenizer = pre_tokenizers.Sequence(stages)
    smol.decoder = decoders.ByteLevel()
    smol.train_from_iterator(AWKWARD, trainers.BpeTrainer(vocab_size=600))
    yield smol


def test_the_page_s_tokens_are_python_s_for_awkward_prompts(page, site):
    shuffle = random.Random(0)
    letters = "".join(AWKWARD[:-1])
    prompts = AWKWARD + ["".join(shuffle.choices(letters, k=12)) for _ in range(200)]
    opened(page, f"{site.url}/text/")
    script = """
        const [file, prompts] = JSON.parse(arguments[0]);
        const { Prompts } = await import("./page/prompts.js");
        const reader = new Prompts(await import("./page/runtime/tokenizers.js"), file);
        return prompts.map((prompt) => reader.encode(prompt));"""
    for tokenizer in tokenizers():
        tokenizer.enable_padding(pad_id=1, length=160)
        rows = tokenizer.encode_batch([" ".join(prompt.split()) for prompt in prompts])
        given = json.dumps([json.loads(tokenizer.to_str()), prompts])
        found = page.driver.execute_script(script, given)
        expected = [{"ids": row.ids, "mask": row.attention_mask} for row in rows]
        assert [p for p, a, b in zip(prompts, found, expected, strict=True) if a != b] == []


@pytest.mark.parametrize("count", [16, 75, 1000])
def test_the_page_s_noise_is_torch_s(page, site, count):
    opened(page, f"{site.url}/ddpm/")
    script = """
        const noise = new (await import("./page/noise.js")).Noise(3);
        return [0, 1].map(() => [...noise.normal(arguments[0])]);"""
    generator = seeded(3)
    expected = np.array([torch.randn(count, generator=generator).numpy() for _ in range(2)])
    assert np.array(page.driver.execute_script(script, count)) == pytest.approx(expected, abs=1e-5)
