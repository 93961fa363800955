"""The exported page, beside the same model in float32: its download, and its first picture's time.

It needs Chromium and its driver. Each visit is a first one: the browser may cache nothing.
"""

import argparse
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnxruntime
import torch
from harness import hardware, interleaved, print_table
from selenium import webdriver

from discreta import aquarius
from discreta.aquarius.export.folder import CPU
from discreta.aquarius.storage.model_file import find_model_file

FIRST_PICTURE = """
const find = (selector) => document.querySelector(selector);
find("#seed").value = 0;
find("#count").value = 1;
find("#draw").click();
while (!find("#status").textContent.includes("drawn")) {
  if (find("#error").textContent) throw new Error(find("#error").textContent);
  await new Promise((done) => setTimeout(done, 10));
}
const canvas = find("canvas");
return {
  prompt: find("#prompt").value,
  drawing: parseFloat(find("#detail").textContent),
  pixels: [...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data],
};"""


class Link:
    """A line that all requests share."""

    def __init__(self, megabits: float) -> None:
        self.bytes_a_second = megabits * 1e6 / 8
        self.sent = 0
        self.free_at = 0.0
        self.lock = threading.Lock()

    def carry(self, count: int) -> None:
        with self.lock:
            self.sent += count
            self.free_at = max(self.free_at, time.perf_counter()) + count / self.bytes_a_second
            done = self.free_at
        time.sleep(max(0, done - time.perf_counter()))


@contextmanager
def hosting(folder: Path, link: Link) -> Iterator[str]:
    class Host(SimpleHTTPRequestHandler):
        def end_headers(self) -> None:
            self.send_header("Cache-Control", "no-store")
            super().end_headers()

        def copyfile(self, source: BinaryIO, out: BinaryIO) -> None:
            while chunk := source.read(2**19):
                link.carry(len(chunk))
                out.write(chunk)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Host, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_in_float32(exported: Path, twin: Path) -> None:
    """Copy an export, with its denoiser's weights expanded by onnxruntime."""
    shutil.copytree(exported, twin)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.optimized_model_filepath = str(twin / "unet.onnx")
    onnxruntime.InferenceSession(exported / "unet.onnx", options)


def psnr_against_dense(run: str, prompt: str, pixels: list[int]) -> float:
    dense = aquarius.AquariusPipeline.from_pretrained(run, "dense", dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    (expected,) = dense(prompt or None, generator=generator, output_type="np").images
    found = np.reshape(pixels, (*expected.shape[:2], 4))[..., :3] / 255
    return -10 * np.log10(np.square(found - expected).mean())


def measure(run: str, sites: Path, megabits: float, rounds: int) -> None:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless", "no-sandbox", "disable-gpu", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    link = Link(megabits)
    seen: dict[str, list[dict]] = {"exported": [], "float32": []}
    with hosting(sites, link) as url, webdriver.Chrome(options, service) as browser:
        browser.set_script_timeout(600)

        def visit(name: str) -> None:
            link.sent = 0
            browser.get(f"{url}/{name}/")
            seen[name].append(browser.execute_script(FIRST_PICTURE) | {"sent": link.sent})

        browser.get(url)
        times = interleaved({name: partial(visit, name) for name in seen}, rounds, 0)
    rows = []
    for name, visits in seen.items():
        last = visits[-1]
        sizes = (sites / name / "unet.onnx").stat().st_size / 1e6, last["sent"] / 1e6
        seconds = times[name], statistics.median(one["drawing"] for one in visits)
        psnr = psnr_against_dense(run, last["prompt"], last["pixels"])
        rows.append([name, *(f"{x:.2f}" for x in sizes), *(f"{x:.1f}" for x in (*seconds, psnr))])
    first = f"first picture at {megabits:g} Mbit/s, s"
    print_table(["", "unet.onnx, MB", "download, MB", first, "of it drawing", "PSNR, dB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("site", type=Path, help="what `export RUN --web` wrote, with no option")
    parser.add_argument("--megabits", type=float, default=50, help="a second")
    parser.add_argument("--rounds", type=int, default=3, help="of timing")
    options = parser.parse_args()
    print(hardware(CPU))
    print(f"the packed file: {find_model_file(options.run).stat().st_size / 1e6:.2f} MB")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(options.site, Path(folder, "exported"))
        write_in_float32(options.site, Path(folder, "float32"))
        measure(options.run, Path(folder), options.megabits, options.rounds)


if __name__ == "__main__":
    main()
