"""The one reader of everything that is stored: it checks the version, and brings it up to date.

Each model declares its formats in its `migrations.py`, so that no other code meets an old one.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from discreta.errors import DamagedFileError, DiscretaError
from discreta.files import read_json, write_json

Stored = dict[str, Any]
Migration = Callable[[Stored], None]
"""Edits a document, in place, into what the next version would have stored."""


@dataclass(frozen=True)
class Format:
    name: str
    migrations: Sequence[Sequence[Migration]] = ()
    """The steps from version 1 to 2, those from 2 to 3, and so on."""

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def check(self, version: object, source: object) -> int:
        """Return `version`, if this Discreta reads it. `source` names the file in an error."""
        text = str(version)
        if not text.isdecimal() or len(text) > 9 or int(text) < 1:
            raise DamagedFileError(f"{source}: the file is damaged: its version is {version!r}")
        if int(text) > self.version:
            raise DiscretaError(
                f"{source}: format version {version} is newer than this Discreta reads "
                f"({self.version}); upgrade Discreta"
            )
        return int(text)

    def upgraded(self, stored: Mapping[str, Any], version: object, source: object) -> Stored:
        """Return a document of some `version` as today's version holds it."""
        document = dict(stored)
        for steps in self.migrations[self.check(version, source) - 1 :]:
            document = deepcopy(document)
            for step in steps:
                step(document)
        return document

    def read_json(self, path: Path) -> Stored:
        """Return the object in a JSON file, up to date and without `format` and `version`."""
        stored = read_json(path)
        if not isinstance(stored, dict) or "version" not in stored:
            raise DamagedFileError(f"{path}: not a {self.name} file")
        version = stored.pop("version")
        stored.pop("format", None)
        return self.upgraded(stored, version, path)

    def write_json(self, path: Path, document: Mapping[str, Any]) -> None:
        write_json(path, {"format": self.name, "version": self.version, **document})


def added(meanings: Mapping[str, Any]) -> Migration:
    """Give each dotted key that a document lacks the value that its absence meant."""

    def add(document: Stored) -> None:
        for key, value in meanings.items():
            section, name = _section_of(document, key)
            section.setdefault(name, deepcopy(value))

    return add


def renamed(names: Mapping[str, str]) -> Migration:
    """Move the value of each old dotted key to its new one."""

    def rename(document: Stored) -> None:
        for old, new in names.items():
            source, old_name = _section_of(document, old)
            if old_name in source:
                target, new_name = _section_of(document, new)
                target[new_name] = source.pop(old_name)

    return rename


def _section_of(document: Stored, key: str) -> tuple[Stored, str]:
    """Return the mapping in which a dotted key belongs, which is made if need be, and its name."""
    *parents, name = key.split(".")
    for parent in parents:
        if not isinstance(document.get(parent), dict):
            document[parent] = {}
        document = document[parent]
    return document, name
