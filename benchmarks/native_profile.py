"""Where a step of the 558M UNet goes on `native`, and how near the CPU's peak its products run."""

import argparse
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from full_size import random_model_file, step_inputs
from harness import hardware, print_table, seconds

from discreta import aquarius
from discreta.aquarius.lowbit.backends.native import compiler, library

KINDS = {"product": "products", "attention": "attention"}


def peak_rate(path: str) -> float:
    """Return the 8-bit products a second of as many cores as torch uses, all at once."""
    with tempfile.TemporaryDirectory() as scratch:
        program, source = Path(scratch, "peak"), Path(__file__).with_name("integer_peak.cpp")
        flags = ["-O2", f"-DPATH_{path.upper()}", *compiler.paths()[path]]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        cores = range(torch.get_num_threads())
        runs = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in cores]
        return sum(float(run.communicate()[0]) for run in runs)


def profile(unet: Any, side: int, peak: float, rounds: int) -> list[str]:
    kernel, inputs, spent, products = library.load(), step_inputs(side), Counter(), Counter()

    def timed(name: str, job: Any) -> None:
        start = time.perf_counter()
        library.Library.call(kernel, name, job)
        spent[KINDS.get(name, "rounding")] += time.perf_counter() - start
        if name == "product":
            taps, pixels = job.y.kernel * job.x.kernel, job.y.output * job.x.output
            products[name] += job.rows * job.levels.channels * taps * pixels

    unet(*inputs)
    kernel.call = timed
    total = seconds(lambda: [unet(*inputs) for _ in range(rounds)])
    del kernel.call
    shares = [spent[kind] / total for kind in (*KINDS.values(), "rounding")]
    rate = products["product"] / spent["products"]
    cells = (f"{share:.0%}" for share in (*shares, 1 - sum(shares)))
    return [str(side), f"{total / rounds:.2f}", *cells, f"{rate / 1e9:.0f}", f"{rate / peak:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, path = parser.parse_args().rounds, library.load().path
    unet, peak = aquarius.load_packed(random_model_file(), "native"), peak_rate(path)
    print(f"{hardware(unet.device)}; the {path} path; a peak of {peak / 1e9:.0f} GMAC/s")
    header = ["px", "step, s", *KINDS.values(), "rounding", "the rest", "GMAC/s", "of the peak"]
    print_table(header, (profile(unet, side, peak, rounds) for side in (256, 512)))


if __name__ == "__main__":
    main()
