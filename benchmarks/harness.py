"""What the benchmarks share: interleaved timing, peak memory, and tables."""

import multiprocessing
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from discreta.console import table_lines

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((x.split(": ")[1] for x in lines if x.startswith("model name")), platform.machine())
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def seconds(function: Callable[[], object]) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    function()
    return now() - start


def _cpu_ticks() -> tuple[int, int]:
    """Return the time that other virtual machines took from this one, and all that it wanted."""
    user, nice, system, _, _, irq, soft, steal = map(
        int, Path("/proc/stat").read_text().split()[1:9]
    )
    return steal, user + nice + system + irq + soft + steal


def interleaved(
    contestants: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 1
) -> dict[str, float]:
    """Return each one's median seconds. They take turns, so that any drift hits all alike."""
    before = _cpu_ticks()
    times = [{name: seconds(f) for name, f in contestants.items()} for _ in range(warm_up + rounds)]
    stolen, wanted = (now - then for now, then in zip(_cpu_ticks(), before, strict=True))
    share = stolen / max(wanted, 1)
    advice = "; compare on one thread" if share > 0.05 and torch.get_num_threads() > 1 else ""
    print(f"steal time: {share:.1%}{advice}", flush=True)
    return {name: statistics.median(t[name] for t in times[warm_up:]) for name in contestants}


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def memory_mb(field: str = "VmRSS") -> float:
    """Return this process's resident memory, or with "VmHWM" its peak. Linux alone has these."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def watch_own_memory(interval: float) -> list[float]:
    """Return a list that gains a reading in MB at each interval, without mapped files' pages."""
    readings = [memory_mb("RssAnon")]

    def watch() -> None:
        while True:
            readings.append(memory_mb("RssAnon"))
            time.sleep(interval)

    threading.Thread(target=watch, daemon=True).start()
    return readings


def added_peak_mb(function: Callable[[], object], device: torch.device) -> float:
    """Return how far `function` raises the memory of the process, or of the GPU, at its peak."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory_mb()
    function()
    return memory_mb("VmHWM") - before


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for line in table_lines(header, rows, markdown=True):
        print(line, flush=True)
