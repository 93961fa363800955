"""Where a step goes on `native`, and how near the CPU's peak its products run.

The cases are those of `aquarius_inference.py`.
"""

import argparse
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from aquarius_inference import CASES
from full_size import model_inputs, random_model_file
from harness import hardware, interleaved, print_table

from discreta import aquarius
from discreta.aquarius.lowbit.backends.native import compiler, library

KINDS = {
    "product": "products",
    "attention": "attention",
    "round_images": "rounding",
    "round_columns": "rounding",
}
SHOWN = list(dict.fromkeys(KINDS.values()))


def peak_rate(path: str) -> float:
    """Return the 8-bit products a second of as many cores as torch uses, all at once."""
    with tempfile.TemporaryDirectory() as scratch:
        program, source = Path(scratch, "peak"), Path(__file__).with_name("integer_peak.cpp")
        flags = ["-O2", f"-I{compiler.SOURCES}", f"-DPATH_{path.upper()}", *compiler.paths()[path]]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        cores = range(torch.get_num_threads())
        runs = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in cores]
        return sum(float(run.communicate()[0]) for run in runs)


def profile(case: str, peak: float, rounds: int) -> list[str]:
    name, *sizes = case.split(":")
    model = aquarius.load_packed(random_model_file(name), "native")
    inputs = model_inputs(name, *map(int, sizes))
    kernel = library.load()
    spent = Counter()
    products = 0

    def timed(function: str, job: Any) -> None:
        nonlocal products
        start = time.perf_counter()
        library.Library.call(kernel, function, job)
        spent[KINDS.get(function)] += time.perf_counter() - start
        if function == "product":
            rows = job.outputs * (2 if job.gate else 1)
            depth = job.levels.channels * job.y.kernel * job.x.kernel
            products += rows * depth * job.levels.images * job.y.output * job.x.output

    model(*inputs)
    kernel.call = timed
    total = interleaved({case: lambda: [model(*inputs) for _ in range(rounds)]}, 1, warm_up=0)[case]
    del kernel.call
    shares = [spent[kind] / total for kind in SHOWN]
    rate = products / spent["products"]
    cells = (f"{share:.0%}" for share in (*shares, 1 - sum(shares)))
    return [case, f"{total / rounds:.2f}", *cells, f"{rate / 1e9:.0f}", f"{rate / peak:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    path = library.load().path
    peak = peak_rate(path)
    print(f"{hardware(torch.device('cpu'))}; the {path} path; a peak of {peak / 1e9:.0f} GMAC/s")
    header = ["case", "step, s", *SHOWN, "the rest", "GMAC/s", "of the peak"]
    print_table(header, [profile(case, peak, options.rounds) for case in options.cases])


if __name__ == "__main__":
    main()
