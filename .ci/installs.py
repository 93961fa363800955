"""Install Discreta into a new environment outside the checkout, and use it there."""

import argparse
import subprocess
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEMO = "runs/aquarius-digits"


def run(*command: object, cwd: Path) -> None:
    print("$", *command, flush=True)
    subprocess.run([str(word) for word in command], cwd=cwd, check=True)


def fresh(home: Path, tools: Path, overrides: list[str]) -> None:
    run(tools / "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=home)
    for name, source in {"wheel": next(home.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}.items():
        (work := home / name).mkdir()
        run(tools / "pip", "install", "--quiet", source, cwd=work)
        run(tools / "discreta", "didicm", "train", *overrides, cwd=work)
        run(tools / "discreta", "aquarius", "train", *overrides, cwd=work)
        kernel = f"from discreta.aquarius import *; print(load_packed({DEMO!r}).backend)"
        if (
            used := subprocess.check_output([tools / "python", "-c", kernel], cwd=work)
        ) != b"native\n":
            raise SystemExit(f"from the {name}, auto takes {used!r} and not the native kernel")
        recipe = "from discreta import didicm; print(didicm.Config.load('finetune').model)"
        run(tools / "python", "-c", recipe, cwd=work)
        run(tools / "pip", "uninstall", "--quiet", "--yes", "discreta", cwd=work)


def oldest(home: Path, tools: Path, options: list[str]) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    bounds = project["dependencies"] + extras["onnx"] + extras["tensorboard"]
    pins = [requirement.replace(">=", "==") for requirement in bounds]
    run(tools / "pip", "install", "--quiet", ROOT, "pytest", "psutil", *pins, cwd=home)
    run(tools / "pytest", "-q", *options, cwd=ROOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["fresh", "oldest"])
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="for the demos, or for pytest")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(environment := Path(scratch, "environment"), with_pip=True)
        check = fresh if options.what == "fresh" else oldest
        check(Path(scratch), environment / "bin", options.rest)


if __name__ == "__main__":
    main()
