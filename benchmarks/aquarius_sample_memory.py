"""The peak memory of `sample` for few pictures and for a million, by count and from a file.

    python benchmarks/aquarius_sample_memory.py runs/aquarius-demo

Each command runs in a new process, and is stopped once it has written 100 pictures.
"""

import argparse
import io
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

import torch
from harness import hardware, in_new_process, memory_mb, print_table

from discreta import cli

DRAWN = 100


class StopWhenDrawn(io.StringIO):
    """`sample` prints the path of each picture that it has written."""

    def flush(self) -> None:
        if self.getvalue().count(".png") == DRAWN:
            self.write(".png")
            raise KeyboardInterrupt


def peak_mb(arguments: list[str]) -> float:
    with tempfile.TemporaryDirectory() as out:
        with redirect_stdout(StopWhenDrawn()), suppress(SystemExit):
            cli.main(["aquarius", "sample", *arguments, "--device", "cpu", "--out", out])
        if (found := len(list(Path(out).glob("*.png")))) != DRAWN:
            raise RuntimeError(f"sample drew {found} pictures")
    return memory_mb("VmHWM")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--prompt", default="a red seven")
    options = parser.parse_args()
    rows = []
    for count in (DRAWN, 1_000_000):
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
            file.writelines(f"{options.prompt}\n" for _ in range(count))
            file.flush()
            ways = [options.prompt, "--count", str(count)], ["--prompts", file.name]
            peaks = [in_new_process(peak_mb, [options.run, *way]) for way in ways]
        rows.append([f"{count:,}", *(f"{peak:.0f}" for peak in peaks)])
    print(hardware(torch.device("cpu")))
    print_table(["Pictures asked for", "`--count`, MB", "`--prompts FILE`, MB"], rows)


if __name__ == "__main__":
    main()
