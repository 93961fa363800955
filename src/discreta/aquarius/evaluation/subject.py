"""What a report is of."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from discreta.aquarius.config import Config
from discreta.data.captioned import caption_for
from discreta.files import PathLike
from discreta.report import public_name
from discreta.training.run_folder import RECORD, read_record


@dataclass(frozen=True)
class Subject:
    run: str
    data: str = ""
    unseen_prompts: frozenset[str] = frozenset()
    """Those of the classes that were kept out of training."""

    @classmethod
    def of(cls, model: PathLike, training: Mapping[str, Any], other_data: str | None) -> Self:
        """`training` is what a model file records of its run."""
        data = Config.from_stored(training.get("config", {})).data
        if path := other_data or data.path:
            name = public_name(path)
        elif training.get("data_fingerprint"):
            name = "the embedded digits"
        else:
            name = "a data set given in Python"
        unseen = (caption_for(label, data.caption_template) for label in data.unseen_classes)
        return cls(public_name(model), name, frozenset(unseen))

    @classmethod
    def of_run(cls, run: Path) -> Self:
        if not (run / RECORD).exists():  # a conversion that only rounds
            return cls(public_name(run))
        return cls.of(run, read_record(run)["aquarius"]["training"], None)

    def marked(self, prompt: str) -> str:
        return f"{prompt} (unseen)" if prompt in self.unseen_prompts else prompt
