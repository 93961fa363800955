"""Pinned packages from npm, fetched by the user's own client and so from the user's registry."""

import base64
import hashlib
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from discreta.console import note
from discreta.data.remembering import cache_home
from discreta.errors import DiscretaError
from discreta.files import replacing

# By default, npm waits for over a minute before it says that it is offline.
_FLAGS = ["--ignore-scripts", "--loglevel=error", "--fetch-retry-maxtimeout=1000"]
_FLAGS += ["--fetch-retry-mintimeout=1000"]


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    sha512: str
    """Of its archive, in base 64, as `npm view NAME@VERSION dist.integrity` prints it."""

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def cached(self) -> Path:
        """Where its archive is kept, under the name that `npm pack` gives it."""
        stem = self.name.removeprefix("@").replace("/", "-")
        return cache_home(None) / "npm" / f"{stem}-{self.version}.tgz"

    def extract(self, files: Mapping[str, Path]) -> None:
        """Copy some of its files, each to the path that is given for it."""
        if not self._is_sound(self.cached):
            self._fetch()
        with tarfile.open(self.cached) as archive:
            for member in archive:
                path = files.get(member.name.removeprefix("package/"))
                if path and (content := archive.extractfile(member)):
                    path.write_bytes(content.read())

    def _is_sound(self, archive: Path) -> bool:
        digest = hashlib.sha512(archive.read_bytes() if archive.is_file() else b"").digest()
        return base64.b64encode(digest).decode() == self.sha512

    def _fetch(self) -> None:
        npm = shutil.which("npm")
        if not npm:
            raise self._not_had("npm is not installed", "install Node.js, which includes npm")
        note(f"fetching {self} from npm")
        advice = "check the network, and the registry that `npm config get registry` names"
        with tempfile.TemporaryDirectory() as scratch:
            command = [npm, "pack", str(self), "--pack-destination", scratch, *_FLAGS]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode:
                cause = " ".join(result.stderr.replace("npm error", "").split())[:200]
                raise self._not_had(f"npm could not fetch it ({cause})", advice)
            archive = Path(scratch, self.cached.name)
            if not self._is_sound(archive):
                raise self._not_had("what npm fetched has another digest than was pinned", advice)
            with replacing(self.cached, reserved=True) as path:
                shutil.copyfile(archive, path)

    def _not_had(self, cause: str, advice: str) -> DiscretaError:
        return DiscretaError(
            f"the page needs {self}, and {cause}; {advice}. Or run `npm pack {self}` on another "
            f"machine, and copy its file to {self.cached}"
        )
