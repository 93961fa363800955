"""`save_pretrained` and `push_to_hub`, with diffusers' arguments, each honoured or refused."""

import glob
import hashlib
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import huggingface_hub

from discreta.aquarius.storage.card import model_card
from discreta.aquarius.storage.model_file import FILE_NAME, INDEX
from discreta.console import note, warn
from discreta.errors import DiscretaError
from discreta.files import PathLike, write_text
from discreta.hub import explanation

CARD = "README.md"
_ANY_NAME = "OWNER/NAME"
# Arguments of diffusers, each with the value that describes what we write anyway.
_FIXED = {
    "safe_serialization": True,
    "variant": None,
    "max_shard_size": None,
    "use_flashpack": False,
}


@dataclass(frozen=True)
class Upload:
    repo_id: str
    private: bool | None = None
    token: str | bool | None = None
    commit_message: str | None = None
    commit_description: str | None = None
    create_pr: bool = False
    revision: str | None = None
    subfolder: str | None = None


class Publishes:
    """A model that can be saved for the Hugging Face hub, and sent there."""

    def _write_files(self, folder: Path) -> list[Path]:
        """Write the model, and return all its files."""
        raise NotImplementedError

    def save_pretrained(
        self,
        save_directory: PathLike,
        *,
        push_to_hub: bool = False,
        is_main_process: bool = True,
        **options: Any,
    ) -> None:
        """Write the model to a folder. With `push_to_hub`, upload the files that this wrote.

        `options` are those of `push_to_hub`. `repo_id` is by default the folder's name.
        """
        folder = Path(save_directory).expanduser()
        given = _checked(options)
        if given and not push_to_hub:
            raise DiscretaError(f"{min(given)} is for an upload; add push_to_hub=True")
        if not is_main_process:
            return
        if push_to_hub:
            self._push(folder, Upload(**{"repo_id": folder.resolve().name, **given}))
            return
        files = self._write_files(folder)
        if folder / INDEX in files:  # a network alone may be one part of a stock pipeline
            _write_card(folder, files, _ANY_NAME)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Upload the model, and return the commit's address.

        `options` are `private`, `token`, `commit_message`, `commit_description`, `create_pr`,
        `revision` and `subfolder`.
        """
        upload = Upload(repo_id, **_checked(options))
        with tempfile.TemporaryDirectory(prefix="discreta-") as folder:
            return self._push(Path(folder), upload)

    def _push(self, folder: Path, upload: Upload) -> str:
        files = self._write_files(folder)
        _write_card(folder, files, _ANY_NAME)  # so the folder is whole, even if the hub refuses
        try:
            repo_id = _open_repository(upload)
            name = f"{repo_id}/{upload.subfolder}" if upload.subfolder else repo_id
            if not _write_card(folder, files, name):
                warn(f"{folder / CARD} is yours, so it is not uploaded; to do that, use: hf upload")
            elif _may_replace_card_of(repo_id, upload):
                files.append(folder / CARD)
            else:
                note(f"kept the {CARD} of {name}, which Discreta did not write, or was edited")
            return huggingface_hub.upload_folder(
                repo_id=repo_id,
                folder_path=folder,
                allow_patterns=[glob.escape(file.relative_to(folder).as_posix()) for file in files],
                path_in_repo=upload.subfolder,
                token=upload.token,
                commit_message=upload.commit_message or "Upload with Discreta",
                commit_description=upload.commit_description,
                create_pr=upload.create_pr,
                revision=upload.revision,
            )
        except DiscretaError:
            raise
        except Exception as error:  # the hub's client raises errors of many families
            raise DiscretaError(
                f"cannot upload to '{upload.repo_id}' on the Hugging Face hub "
                f"({explanation(error)}). Check the name and the network, and log in with: "
                "hf auth login"
            ) from error


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are set for an upload. Raise for any that we cannot honour."""
    known = [field.name for field in fields(Upload)]
    for key, value in options.items():
        if key in _FIXED and value != _FIXED[key]:
            raise DiscretaError(
                f"a packed model is one safetensors file, so it takes no {key}={value!r}"
            )
        if key not in _FIXED and key not in known:
            raise DiscretaError(f"unknown argument '{key}'; an upload takes {', '.join(known)}")
    return {key: value for key, value in options.items() if key in known and value is not None}


def _open_repository(upload: Upload) -> str:
    """Return the repository's whole id, and make it if need be."""
    from huggingface_hub.errors import OfflineModeIsEnabled, RepositoryNotFoundError

    repo_id = huggingface_hub.create_repo(
        upload.repo_id, private=upload.private, token=upload.token, exist_ok=True
    ).repo_id
    # The hub ignores `private` for a repository that exists. One that cannot be seen is not
    # public, and offline nothing is sent.
    with suppress(RepositoryNotFoundError, OfflineModeIsEnabled):
        if upload.private and not huggingface_hub.model_info(repo_id, token=upload.token).private:
            raise DiscretaError(
                f"{repo_id} exists and is public, so nothing was uploaded; make it private in its "
                "settings, or choose another repo_id"
            )
    return repo_id


def _write_card(folder: Path, files: list[Path], name: str) -> bool:
    """Return False if the folder has a README of the user's, which stays."""
    path = folder / CARD
    if path.is_symlink() or (path.exists() and not _is_sealed(path)):
        return False
    text = model_card(folder / FILE_NAME, name, is_pipeline=folder / INDEX in files)
    write_text(path, f"{text}{_seal(text.encode()).decode()}", reserved=True)
    return True


def _may_replace_card_of(repo_id: str, upload: Upload) -> bool:
    from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError

    try:
        path = huggingface_hub.hf_hub_download(
            repo_id, CARD, subfolder=upload.subfolder, revision=upload.revision, token=upload.token
        )
    except (EntryNotFoundError, RepositoryNotFoundError):
        return True
    return _is_sealed(Path(path))


def _seal(content: bytes) -> bytes:
    """Return a card's last line. By it, a copy on the hub too shows whether it was edited."""
    return f"<!-- discreta {hashlib.sha256(content).hexdigest()[:16]} -->\n".encode()


def _is_sealed(path: Path) -> bool:
    content = path.read_bytes()
    return content.endswith(_seal(content[: -len(_seal(b""))]))
