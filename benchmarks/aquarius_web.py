"""The exported page, beside the same model in float32: its download, and its first picture's time.

It needs Chromium and its driver. Each visit is a first one: the browser may cache nothing.
"""

import argparse
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import BinaryIO

import onnxruntime
from harness import hardware, interleaved, print_table
from selenium import webdriver

from discreta.aquarius.export.folder import CPU
from discreta.cli import main as discreta

FIRST_PICTURE = """
const [status, error] = ["status", "error"].map((id) => document.getElementById(id));
document.getElementById("count").value = 1;
document.getElementById("draw").click();
while (!status.textContent.includes("drawn")) {
  if (error.textContent) throw new Error(error.textContent);
  await new Promise((done) => setTimeout(done, 10));
}"""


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


def measure(site: Path, megabits: float, rounds: int) -> None:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless", "no-sandbox", "disable-gpu", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    link = Link(megabits)
    downloads = {}
    with hosting(site, link) as url, webdriver.Chrome(options, service) as browser:
        browser.set_script_timeout(120)

        def visit(name: str) -> None:
            link.sent = 0
            browser.get(f"{url}/{name}/")
            browser.execute_script(FIRST_PICTURE)
            downloads[name] = link.sent

        browser.get(url)
        visits = {name: partial(visit, name) for name in ("exported", "float32")}
        times = interleaved(visits, rounds, 0)
    rows = []
    for name, took in times.items():
        sizes = (site / name / "unet.onnx").stat().st_size, downloads[name]
        rows.append([name, *(f"{size / 1e6:.1f}" for size in sizes), f"{took:.1f}"])
    print_table(
        ["", "unet.onnx, MB", "download, MB", f"first picture at {megabits:g} Mbit/s, s"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run, or a folder that `export --web` has written")
    parser.add_argument("--megabits", type=float, nargs="+", default=[50], help="a second")
    parser.add_argument("--rounds", type=int, default=3, help="of timing")
    options = parser.parse_args()
    print(hardware(CPU))
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "exported")
        if Path(options.run, "index.html").exists():
            shutil.copytree(options.run, exported)
        else:
            discreta(["aquarius", "export", options.run, "--out", str(exported), "--web"])
        write_in_float32(exported, Path(folder, "float32"))
        for megabits in options.megabits:
            measure(Path(folder), megabits, options.rounds)


if __name__ == "__main__":
    main()
