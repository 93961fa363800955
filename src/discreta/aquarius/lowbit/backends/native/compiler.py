"""Compiling the kernel: one shared library for each path, which links against nothing of torch's.

The installer runs this file before any dependency is there, so it imports the standard library
alone. Run it by hand to build with other flags.
"""

import argparse
import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = HERE / "csrc"
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512vnni", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
_X86 = {
    "amx": [*_AVX512, "-mavx512bf16", "-mamx-tile", "-mamx-int8", "-mamx-bf16"],
    "avx512_vnni": _AVX512,
    "avx_vnni": [*_AVX2, "-mavxvnni"],
    "avx2": _AVX2,
}
_ARM = {"sdot": ["-march=armv8.2-a+dotprod"]}
_MACHINES = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}
_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fno-math-errno -fPIC -fvisibility=hidden -Wno-psabi"


def paths(machine: str = platform.machine()) -> dict[str, list[str]]:
    """Return a kind of machine's paths with their compiler flags, the fastest first."""
    return {**_MACHINES.get(machine.lower(), {}), "portable": []}


@cache
def library_name(path: str) -> str:
    """The name covers the source, so that a stale library is never called with new structs."""
    files = sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return f"kernel-{path}-{digest[:12]}.so"


def compile_path(path: str, out: Path, flags: Sequence[str]) -> str | None:
    """Compile the source for one path to `out`; return the compiler's complaint if that fails."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    sources = sorted(map(str, SOURCES.glob("*.cpp")))
    command = [*compiler, *_FLAGS.split(), f"-DPATH_{path.upper()}", *flags, *sources, f"-o{out}"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        return f"there is no C++ compiler named '{compiler[0]}'"
    return (result.stderr.strip() or "the compiler failed") if result.returncode else None


def build(
    folder: Path = HERE, flags: Sequence[str] = (), only: Sequence[str] = ()
) -> dict[str, str]:
    """Build this machine's libraries in `folder`; return why each that failed did so."""
    folder.mkdir(parents=True, exist_ok=True)
    wanted = {path: own for path, own in paths().items() if not only or path in only}
    for stale in {*folder.glob("kernel-*.so")} - {folder / library_name(path) for path in paths()}:
        stale.unlink()

    def attempt(path: str) -> str | None:
        return compile_path(path, folder / library_name(path), ["-shared", *wanted[path], *flags])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        complaints = dict(zip(wanted, pool.map(attempt, wanted), strict=True))
    return {path: complaint for path, complaint in complaints.items() if complaint}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE, help="the folder for the libraries")
    parser.add_argument("--only", nargs="+", default=[], choices=list(paths()))
    options, compiler_flags = parser.parse_known_args()
    if failures := build(options.out, compiler_flags, options.only):
        parser.exit(1, "".join(f"{path}: {text}\n" for path, text in failures.items()))
