"""Compiles Aquarius's native kernel when a wheel is built. Without a compiler, it is left out."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

PACKAGE = "discreta/aquarius/lowbit/backends/native"


class NativeKernel(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source = Path(self.root, "src", PACKAGE)
        self._scratch = tempfile.TemporaryDirectory()
        folder = source if version == "editable" else Path(self._scratch.name)
        failures = runpy.run_path(str(source / "compiler.py"))["build"](folder)
        if "portable" in failures:
            self.app.display_warning(
                f"Discreta is built without its native kernel: {failures['portable']}\n"
                "All else works, but Aquarius will sample more slowly on a CPU."
            )
            return
        for path, complaint in failures.items():
            self.app.display_warning(f"The native kernel lacks its {path} path: {complaint}")
        if version != "editable":
            files = folder.glob("*.so")
            build_data["force_include"] |= {str(file): f"{PACKAGE}/{file.name}" for file in files}
            # It calls neither Python nor torch by their binary interfaces, so it suits any version.
            platform = next(t for t in platform_tags() if not t.startswith(("many", "musl")))
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
