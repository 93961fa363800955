"""Checks of the native kernel that need a build of their own. They are for g++ on Linux."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from discreta.aquarius.lowbit.backends.native import compiler
from discreta.aquarius.lowbit.backends.native.library import FOLDER_VARIABLE, available_paths

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests/aquarius/lowbit/backends/native"
STRICT = ["-Wall", "-Wextra", "-Werror"]


def succeed(*complaints: str | None) -> None:
    if any(complaints):
        sys.exit("\n".join(filter(None, complaints)))


def run_tests(folder: Path, *options: str, **variables: str) -> None:
    environment = {**os.environ, FOLDER_VARIABLE: str(folder), **variables}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", TESTS, *options], env=environment, check=True
    )


def warnings(folder: Path) -> None:
    """Every path of this kind of machine compiles without a warning."""
    succeed(*compiler.build(folder, STRICT).values())


def sanitizers(folder: Path) -> None:
    """The tests, under AddressSanitizer and UBSan."""
    flags = [
        "-g",
        "-O1",
        "-fsanitize=address,undefined,float-cast-overflow",
        "-fno-sanitize-recover",
    ]
    succeed(*compiler.build(folder, flags, available_paths()).values())
    names = ["libasan.so", "libstdc++.so"]  # the first must find the second's exceptions at start
    found = (subprocess.check_output(["c++", f"-print-file-name={n}"], text=True) for n in names)
    preload = " ".join(path.strip() for path in found)
    # Python never frees all that it holds, and pytest would swallow a sanitizer's last words.
    run_tests(folder, "--capture=sys", LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0")


def emulated(folder: Path) -> None:
    """The tests on the other paths, with their instructions emulated. It needs AVX2."""
    succeed(*compiler.build(folder, only=["portable"]).values())
    flags = ["-shared", *compiler.paths()["avx2"], f"-I{TESTS / 'emulation'}", "-include", "x86.h"]
    for path in ("amx", "avx512_vnni", "avx_vnni", "sdot"):
        print(f"{path}, in the place of avx2:", flush=True)
        succeed(compiler.compile_path(path, folder / compiler.library_name("avx2"), flags))
        run_tests(folder, "-k", "avx2")


def arm(folder: Path) -> None:
    """ARM's paths compile, and their instructions do under qemu what the emulation assumes."""
    cross = os.environ["CXX"] = "aarch64-linux-gnu-g++"
    for path, flags in compiler.paths("aarch64").items():
        succeed(compiler.compile_path(path, folder / "kernel.so", ["-shared", *flags, *STRICT]))
        options = ["-O2", "-static", f"-DPATH_{path.upper()}", f"-I{compiler.SOURCES}", *flags]
        subprocess.run(
            [cross, *options, TESTS / "emulation/primitives.cpp", "-o", folder / "check"],
            check=True,
        )
        subprocess.run(["qemu-aarch64", folder / "check"], check=True)


def main() -> None:
    checks = {check.__name__: check for check in (warnings, sanitizers, emulated, arm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=list(checks))
    with tempfile.TemporaryDirectory() as scratch:
        checks[parser.parse_args().check](Path(scratch))


if __name__ == "__main__":
    main()
