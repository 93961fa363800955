"""All that needs a GPU, within ten minutes and without a network: `make test-cuda`.

Each part is a process with a time limit, so one that fails or hangs costs only its own results.
The tests and the demos run side by side, and then each backend is timed alone.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import torch
from harness import hardware

from discreta.aquarius.lowbit.backend_table import BACKENDS
from discreta.console import table_lines
from discreta.devices import fastest_dtype, resolve_device
from discreta.errors import DiscretaError
from discreta.startup import granted_cores

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 10  # between Ctrl-C, on which pytest writes its report, and the kill
PASSED = "passed"
DEMOS = {"didicm": "top1", "aquarius": "prompt_agreement"}
TINY_DEMO = ["train.steps=2", "train.batch_size=4", "data.image_size=8"]
TINY_DEMOS = {
    "didicm": [*TINY_DEMO, "model.width=8", "sampler.steps=1"],
    "aquarius": [*TINY_DEMO, "model.channels=[32]", "sampling.steps=1", "evaluation.count=4"],
}
PUBLISHED = """\
## The original's published figures

These are Junyi Du's, for the same UNet on an RTX 5090, with the int4 kernel. On another GPU,
compare the memory and the ratios alone.

| What | Published |
|---|---|
| Resident weights | 323 MB |
| The peak of loading | 362 MB |
| A picture of 256 px | 1.013 s without graphs, and 0.218 s with them: 4.6 times as fast |
| A picture of 512 px, in 20 steps | 3.1 to 3.5 s, in 1.34 GB |
| The same with nothing offloaded | 1.34 to 1.44 s, in 1.92 GB |"""


@dataclass(frozen=True)
class Part:
    name: str
    arguments: Sequence[object]
    """Python's. The part runs in a folder of its own."""


@dataclass(frozen=True)
class Stage:
    parts: Sequence[Part]
    """They run side by side."""
    share: float
    """Of the time that is left, against the shares of the later stages."""


def stages(is_tiny: bool) -> list[Stage]:
    tests: list[object] = ["-m", "pytest", "-m", "cuda", "-v", "--junitxml", "tests.xml"]
    if is_tiny:
        tests += [ROOT / "tests/gpu/test_device.py", "-k", "refuses"]
    else:
        tests += [ROOT / "tests", "--continue-on-collection-errors"]
        tests += ["-n", min(8, granted_cores() // 2), "--dist", "worksteal"]
    speed = [ROOT / "benchmarks/gpu_speed.py", "--models", "../models", *["--tiny"] * is_tiny]

    def demo(model: str) -> Part:
        keys = ["device=cuda", "output_dir=run", *TINY_DEMOS[model] * is_tiny]
        return Part(model, ["-m", "discreta", model, "train", *keys])

    first = [Part("tests", tests), *map(demo, DEMOS), Part("models", [*speed, "prepare"])]
    timed = [name for name in BACKENDS if _runs_on_gpu(name)]
    return [Stage(first, 3), *(Stage([Part(name, [*speed, name])], 1) for name in timed)]


def _runs_on_gpu(backend: str) -> bool:
    device = torch.device("cuda")
    return BACKENDS[backend].module.obstacle(device, fastest_dtype(device)) is None


def run_stages(all_stages: Sequence[Stage], out: Path, seconds: float) -> None:
    end = time.monotonic() + seconds
    for index, stage in enumerate(all_stages):
        shares = sum(later.share for later in all_stages[index:])
        limit = (end - time.monotonic()) * stage.share / shares
        _run_side_by_side(stage.parts, out, limit)
        write_results(out)


def _run_side_by_side(parts: Sequence[Part], out: Path, limit: float) -> None:
    names = ", ".join(part.name for part in parts)
    print(f"{names}: for at most {limit:.0f} s", flush=True)
    processes = {out / part.name: _start(part, out / part.name) for part in parts}
    with ThreadPoolExecutor(len(parts)) as pool:
        try:
            list(pool.map(_finish, processes.values(), processes, [limit] * len(parts)))
        finally:  # Ctrl-C does not reach their groups, and a part may leave workers behind
            for process in processes.values():
                _signal(process, signal.SIGKILL)


def _start(part: Part, folder: Path) -> subprocess.Popen[bytes]:
    folder.mkdir(parents=True)
    threads = max(1, granted_cores() // 4)
    own = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(threads)}
    with (folder / "part.log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, *map(str, part.arguments)],
            cwd=folder,
            env=os.environ | own,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )


def _finish(process: subprocess.Popen[bytes], folder: Path, limit: float) -> None:
    start = time.monotonic()
    grace = min(GRACE_SECONDS, limit / 4)
    try:
        outcome = "failed" if process.wait(limit - grace) else PASSED
    except subprocess.TimeoutExpired:
        outcome = "out of time"
        _signal(process, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
    record = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
    (folder / "outcome.json").write_text(json.dumps(record))
    print(f"  {folder.name}: {outcome}, after {record['seconds']} s", flush=True)


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def outcomes(out: Path) -> dict[str, dict[str, object]]:
    files = sorted(out.glob("*/outcome.json"))
    return {file.parent.name: json.loads(file.read_text()) for file in files}


def write_results(out: Path) -> None:
    """Write the tables from whatever the parts have left, in this run or in an earlier one."""
    parts = [
        {"Part": name, "Outcome": own["outcome"], "Seconds": own["seconds"]}
        for name, own in outcomes(out).items()
    ]
    tables = defaultdict(list, {"Parts": parts})
    for title, row in (*_test_rows(out), *_demo_rows(out), *_measured_rows(out)):
        tables[title].append(row)
    sections = [(out / "heading.md").read_text()]
    for title, rows in tables.items():
        lines = table_lines([*rows[0]], (row.values() for row in rows), markdown=True)
        sections += [f"## {title}", "\n".join(lines)]
    (out / "results.md").write_text("\n\n".join([*sections, PUBLISHED]) + "\n")


def _test_rows(out: Path) -> Iterator[tuple[str, dict[str, object]]]:
    try:
        cases = ElementTree.parse(out / "tests/tests.xml").iterfind(".//testcase[@name]")
    except (OSError, ElementTree.ParseError):  # pytest was killed, and its log has the rest
        return
    counts = Counter({"Passed": 0, "Failed": 0, "Skipped": 0})
    for case in cases:
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            counts["Failed"] += 1
            yield "Tests that failed", {"Test": f"`{case.get('classname')}.{case.get('name')}`"}
        else:
            counts["Skipped" if "skipped" in tags else "Passed"] += 1
    yield "Tests", dict(counts)


def _demo_rows(out: Path) -> Iterator[tuple[str, dict[str, object]]]:
    for model, figure in DEMOS.items():
        if (file := out / model / "run/report/metrics.json").exists():
            metrics = json.loads(file.read_text())
            share = f"{metrics[figure]:.1%} of {metrics['count']}"
            yield "The demos", {"Model": model, "Figure": f"`{figure}`", "Value": share}


def _measured_rows(out: Path) -> Iterator[tuple[str, dict[str, object]]]:
    for file in sorted(out.glob("*/rows.jsonl")):
        yield from map(json.loads, file.read_text().splitlines())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="by default runs/gpu")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all parts")
    parser.add_argument("--only", nargs="+", metavar="PART", help="run these, and keep the rest")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, with tiny models")
    options = parser.parse_args(arguments)
    try:
        device = resolve_device("cuda")
    except DiscretaError:
        parser.error("torch sees no GPU here; `make test-cuda-simulated` needs none")
    every = stages(options.tiny)
    known = [part.name for stage in every for part in stage.parts]
    wanted = options.only or known
    if unknown := set(wanted) - set(known):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(known)}")
    out = options.out or Path("runs/gpu-rehearsal" if options.tiny else "runs/gpu")
    if any(out.glob("*")) and not (out / "heading.md").exists():
        parser.error(f"{out} holds files that are not from this command; choose another --out")
    for name in wanted:  # or a demo would resume, and train no more
        shutil.rmtree(out / name, ignore_errors=True)
    chosen = [Stage([p for p in s.parts if p.name in wanted], s.share) for s in every]
    out.mkdir(parents=True, exist_ok=True)
    remark = "\n\nA rehearsal with tiny models, whose figures mean nothing." * options.tiny
    (out / "heading.md").write_text(f"# {hardware(device)}{remark}")
    run_stages([stage for stage in chosen if stage.parts], out, 60 * options.minutes)
    print(f"\n{(out / 'results.md').read_text()}")
    print(f"These tables are {out / 'results.md'}, and each part's log is PART/part.log.")
    if failed := [name for name in wanted if outcomes(out)[name]["outcome"] != PASSED]:
        sys.exit(f"not passed; to try them again, add: --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
