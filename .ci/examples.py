"""Run the notebooks, `examples/` and the README's Python, with fewer steps and samples."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).resolve().parents[1]
SHORT = ["train.steps=6"]


def reduced(code: str) -> str:
    return re.sub(r'"(steps|count)": \d+', r'"\1": 6', code)


def main() -> None:
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    notebooks = sorted(ROOT.glob("notebooks/*.ipynb"))
    scripts = sorted(ROOT.glob("examples/*.py"))
    if not blocks or not notebooks or not scripts:
        sys.exit("found no examples to run")
    for number, block in enumerate(blocks, 1):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-c", reduced(block)], cwd=folder, check=True)
        print(f"README example {number} ran")
    for path in scripts:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, path, *SHORT], cwd=folder, check=True)
        print(f"examples/{path.name} ran")
    for path in notebooks:
        notebook = nbformat.read(path, as_version=4)
        for cell in notebook.cells:
            cell.source = reduced(cell.source)
        with tempfile.TemporaryDirectory() as folder:
            nbclient.execute(notebook, cwd=folder, timeout=600)
        print(f"{path.name} ran")


if __name__ == "__main__":
    main()
