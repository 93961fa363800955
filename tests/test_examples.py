import ast
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NAMES = ["backbone", "denoiser", "forward_process", "logger", "loss", "quantizer"]
PACKAGES = {"discreta", "discreta.aquarius", "discreta.didicm"}


@pytest.mark.parametrize("name", NAMES)
def test_an_example_is_short_uses_public_names_alone_and_is_in_the_manual(name):
    text = (ROOT / "examples" / f"{name}.py").read_text()
    assert len(text.splitlines()) < 40
    assert text in (ROOT / "docs" / "extending.md").read_text()
    used = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("discreta"):
            used += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            used += [(p, node.attr) for p in PACKAGES if p.split(".")[-1] == node.value.id]
    assert used
    for package, attribute in used:
        assert package in PACKAGES
        public = importlib.import_module(package).__all__
        assert attribute in public or f"{package}.{attribute}" in PACKAGES
