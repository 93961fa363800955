"""Finding a model that a user names: in a folder here, or else on the Hugging Face hub."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub

from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike, existing

T = TypeVar("T")
_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)((?:/\w[^/]*)*)")


def is_hub_id(path: PathLike) -> bool:
    """Whether this is `owner/name`, perhaps with a path inside, and `owner` is no folder here."""
    found = _HUB_ID.fullmatch(path) if isinstance(path, str) else None
    return found is not None and not Path(found[1]).exists()


def is_path(name: str) -> bool:
    """Whether a model's name can only be a path, whatever lies here."""
    return name.startswith((".", "~", "/"))


def is_here(name: str) -> bool:
    """Whether a pretrained model's name means a folder. On the hub it may lack an owner."""
    return is_path(name) or Path(name).is_dir()


def split_name(name: str) -> tuple[str, str]:
    """Return the repository of a name on the hub, and the path inside it."""
    parts = name.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def model_file(name: str, file: str, role: str) -> Path:
    """Return one file of a pretrained model, from its folder or the hub. Errors name the `role`."""
    if not is_here(name):
        return hub_file(name, file, role)
    path = Path(name).expanduser() / file
    if not path.is_file():
        raise DiscretaError(f"{role} '{name}' is no folder with a {file}")
    return path


def hub_file(name: str, file: str, role: str, revision: str | None = None) -> Path:
    repository, inside = split_name(name)
    with _explained(f"{role} '{name}' is no folder here"):
        options = {"subfolder": inside, "revision": revision}
        return Path(huggingface_hub.hf_hub_download(repository, file, **options))  # type: ignore[call-overload]


def here_or_on_hub(path: PathLike, wanted: Sequence[str], **options: Any) -> Path:
    """Return a local path as it is. For a hub id, fetch the file, or the `wanted` in the folder."""
    options = {key: value for key, value in options.items() if value}
    if not is_hub_id(path):
        if "revision" in options:
            raise DiscretaError(f"{path}: a revision is for the hub, and this is a local path")
        return existing(path)
    repository, inside = split_name(str(path))
    prefix = glob.escape(inside)
    patterns = [prefix, *(f"{prefix}/{pattern}" for pattern in wanted)] if inside else list(wanted)
    with _explained(f"{path}: no such file or folder"):
        root = huggingface_hub.snapshot_download(repository, allow_patterns=patterns, **options)
    if not Path(root, inside).exists():
        raise DiscretaError(f"{path}: the hub has no such file, nor {wanted[0]} in such a folder")
    return Path(root, inside)


def offline_if_possible(load: Callable[[], T]) -> T:
    """Return `load()`, which may reach the hub only if it fails without it.

    transformers calls the hub even for a commit that it has cached whole.
    """
    constants = huggingface_hub.constants
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        return load()
    except DiscretaError:
        pass
    finally:
        constants.HF_HUB_OFFLINE = was_offline
    return load()


def explanation(error: BaseException) -> str:
    """Return the gist of a loader's error. A gated model's reason is never on its first line."""
    return _whole(error) if _is_gated(error) else first_line(error)


@contextmanager
def _explained(not_here: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises errors of many families
        if _is_gated(error):
            advice = "Accept its terms on its page, and log in with: hf auth login"
        else:
            advice = "Check the name and the network, or download it elsewhere and give its folder"
        raise DiscretaError(
            f"{not_here}, and it cannot be fetched from the Hugging Face hub "
            f"({_whole(error).rstrip('.')}). {advice}"
        ) from error


def _is_gated(error: BaseException | None) -> bool:
    """The libraries that load models wrap the hub's error in one of their own."""
    from huggingface_hub.errors import GatedRepoError  # imports an HTTP client

    return error is not None and (isinstance(error, GatedRepoError) or _is_gated(error.__cause__))


def _whole(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
