"""The record of a conversion. A stage runs unless its result is recorded, and so it resumes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from discreta.aquarius.config import Config
from discreta.aquarius.conversion.request import SOURCE_DIGEST, Request
from discreta.aquarius.migrations import CONVERSION
from discreta.errors import DiscretaError
from discreta.files import unused_folder
from discreta.training.run_folder import differences
from discreta.training.world import World

_BEFORE_TRAINING: dict[str, Any] = {
    "seed": True,
    "model": {"mode", "group_size"},
    "teacher": {"steps", "guidance_scale"},
    "conversion": True,
}


@dataclass
class Stages:
    request: Request
    run: Path
    world: World
    results: dict[str, Any]
    """With the `inputs` and the `settings` that a resume may not change."""

    @classmethod
    def open(cls, request: Request, run: Path, world: World) -> Self:
        """Return the folder's conversion, which must be the one that is asked for, or a new one."""
        stages = cls(request, run, world, {"settings": {}})
        stages.results = world.on_first(stages._read)
        return stages

    @property
    def path(self) -> Path:
        return self.run / "conversion.json"

    @property
    def config(self) -> Config:
        return self.request.config.with_defaults(self.results["settings"])

    @property
    def kind(self) -> dict[str, Any]:
        """The `mode` and the `group_size`."""
        return self.results["settings"]["model"]

    def once(self, name: str, stage: Callable[[], object]) -> None:
        """Run `stage` on the first rank, unless it has run, and give every rank the results."""
        if name not in self.results:
            self.results = self.world.on_first(lambda: self.save(**{name: stage()}))

    def save(self, **more: object) -> dict[str, Any]:
        CONVERSION.write_json(self.path, self.results | more)
        return self.results | more

    def check_data(self, fingerprint: str) -> None:
        if fingerprint != self.results["data"]:
            self.refuse(f"the data at {self.config.data.path} has changed since it began")

    def _read(self) -> dict[str, Any]:
        if self.path.exists():
            self.results = CONVERSION.read_json(self.path)
        else:
            unused_folder(self.run)
        inputs = self.request.inputs()
        settings = self.config.model_dump(mode="json", include=_BEFORE_TRAINING)
        before = self.results.get("inputs", {}) | self.results["settings"]
        for key, change in differences(before, inputs | settings).items():
            is_source = key == SOURCE_DIGEST
            self.refuse(
                f"the source {self.request.name} has changed since it began"
                if is_source
                else change
            )
        # Release 9cb83d5 did not look for exact weights, and may have stopped while it drew.
        older = {"is_exact": False} if "pictures" in self.results else {}
        return older | self.results if before else {"inputs": inputs, "settings": settings}

    def refuse(self, change: str) -> NoReturn:
        raise DiscretaError(
            f"{self.run}: it holds another conversion: {change}. Nothing was changed; choose "
            "another --out"
        )
