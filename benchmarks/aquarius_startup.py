"""The wait for `sample`'s first picture of one step, against the code of an earlier commit."""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import interleaved, print_table

ROOT = Path(__file__).resolve().parents[1]


def first_picture(source: Path, run: Path, out: str) -> None:
    arguments = [
        "aquarius",
        "sample",
        run,
        "a photo",
        "--steps",
        "1",
        "--device",
        "cpu",
        "--out",
        out,
    ]
    environment = {**os.environ, "PYTHONPATH": str(source)}
    command = [sys.executable, "-u", "-m", "discreta", *arguments]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        if not process.stdout.readline():
            sys.exit(f"the code in {source} cannot sample from {run}")
        process.kill()  # the time to shut down is no part of the wait


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a model that both commits read")
    parser.add_argument("commit")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", options.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=scratch, check=True)
        sources = {options.commit: Path(scratch, "src"), "today": ROOT / "src"}
        times = interleaved(
            {n: partial(first_picture, s, options.run, scratch) for n, s in sources.items()}, 5
        )
    rows = [[name, f"{t:.1f}", f"{t / times[options.commit]:.2f}"] for name, t in times.items()]
    print_table(["", "seconds", "ratio"], rows)


if __name__ == "__main__":
    main()
