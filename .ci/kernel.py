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
EMULATION = TESTS / "emulation"
SANITIZED = [
    "-g1",
    "-O1",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover",
]
STRICT = ["-Wall", "-Wextra", "-Werror"]


def succeed(*complaints: str | None) -> None:
    if any(complaints):
        sys.exit("\n".join(filter(None, complaints)))


def run_sanitized(folder: Path, *arguments: str | Path) -> None:
    """Run pytest on the libraries in `folder`."""
    names = ["libasan.so", "libstdc++.so"]  # the first must find the second's exceptions at start
    found = (subprocess.check_output(["c++", f"-print-file-name={n}"], text=True) for n in names)
    environment = {
        **os.environ,
        FOLDER_VARIABLE: str(folder),
        "LD_PRELOAD": " ".join(path.strip() for path in found),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python never frees all that it holds
    }
    # pytest's usual capture would swallow a sanitizer's last words.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *arguments]
    subprocess.run(command, env=environment, check=True)


def warnings(folder: Path) -> None:
    """Every path of this kind of machine compiles without a warning."""
    succeed(*compiler.build(folder, STRICT).values())


def sanitizers(folder: Path) -> None:
    """The tests, under AddressSanitizer and UBSan."""
    succeed(*compiler.build(folder, SANITIZED, available_paths()).values())
    run_sanitized(folder, TESTS)


def emulated(folder: Path) -> None:
    """The other paths' kernels under the sanitizers, with emulated instructions. It needs AVX2."""
    succeed(*compiler.build(folder, ["-O0"], only=["portable"]).values())  # to ask about the CPU
    flags = [
        "-shared",
        *compiler.paths()["avx2"],
        *SANITIZED,
        f"-I{EMULATION}",
        "-include",
        "x86.h",
    ]
    files = [TESTS / f"test_{name}.py" for name in ("product", "attention", "floats")]
    for path in ("amx", "avx512_vnni", "avx_vnni", "sdot"):
        print(f"{path}, in the place of avx2:", flush=True)
        succeed(compiler.compile_path(path, folder / compiler.library_name("avx2"), flags))
        run_sanitized(folder, *files, "-k", "avx2")


def arm(folder: Path) -> None:
    """ARM's paths compile, and their real instructions give exact products under QEMU."""
    cross = os.environ["CXX"] = "aarch64-linux-gnu-g++"
    for path, flags in compiler.paths("aarch64").items():
        succeed(compiler.compile_path(path, folder / "kernel.so", ["-shared", *flags, *STRICT]))
        options = ["-O2", "-static", f"-DPATH_{path.upper()}", f"-I{compiler.SOURCES}", *flags]
        program = folder / "standalone"
        subprocess.run([cross, *options, EMULATION / "standalone.cpp", "-o", program], check=True)
        subprocess.run(["qemu-aarch64", program], check=True)


def main() -> None:
    checks = {check.__name__: check for check in (warnings, sanitizers, emulated, arm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=list(checks))
    with tempfile.TemporaryDirectory() as scratch:
        checks[parser.parse_args().check](Path(scratch))


if __name__ == "__main__":
    main()
