import inspect
import shutil
from pathlib import Path
from types import SimpleNamespace

import diffusers.pipelines.pipeline_utils as diffusers_loading
import huggingface_hub
import pytest
import torch
from diffusers import DiffusionPipeline
from diffusers.utils import dynamic_modules_utils
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from support import seeded

from discreta.aquarius import AquariusPipeline, load_packed
from discreta.errors import DiscretaError

COMMIT = "c" * 40


def names_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


def copy(source, target, allow_patterns, ignore_patterns=None):
    patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
    for name in filter_repo_objects(names_in(source), **patterns):
        Path(target, name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(source, name), Path(target, name))
    return str(target)


class Hub:
    """One repository, in the folder `hub`."""

    def __init__(self):
        self.calls = {}
        self.private = None
        self.snapshot = Path("cache/models--me--model/snapshots", COMMIT).absolute()

    def create_repo(self, repo_id, **options):
        self.calls["create_repo"] = {"repo_id": repo_id, **options}
        self.private = bool(options["private"]) if self.private is None else self.private
        return SimpleNamespace(repo_id="me/model")

    def upload_folder(self, folder_path, allow_patterns, path_in_repo, **options):
        self.calls["upload_folder"] = options
        return copy(folder_path, Path("hub", path_in_repo or ""), allow_patterns)

    def model_info(self, *_, **__):
        siblings = [SimpleNamespace(rfilename=name) for name in names_in("hub")]
        return SimpleNamespace(private=self.private, siblings=siblings, sha=COMMIT)

    def hf_hub_download(self, repo_id, filename, **_):
        if filename not in names_in("hub"):
            raise EntryNotFoundError(filename)
        return str(Path(copy("hub", self.snapshot, [filename]), filename))

    def snapshot_download(self, repo_id, allow_patterns, ignore_patterns=None, **options):
        self.calls["snapshot_download"] = {"repo_id": repo_id, **options}
        return copy("hub", self.snapshot, allow_patterns, ignore_patterns)


def checked_as(real, mock):
    def call(*arguments, **options):
        inspect.signature(real).bind(*arguments, **options)
        return mock(*arguments, **options)

    return call


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path, _seeded_and_out_of_the_checkout):
    hub = Hub()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(dynamic_modules_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    for name in (name for name in vars(Hub) if not name.startswith("_")):
        mock = getattr(hub, name)
        monkeypatch.setattr(huggingface_hub, name, checked_as(getattr(huggingface_hub, name), mock))
        for module in (diffusers_loading, dynamic_modules_utils):
            monkeypatch.setattr(module, name, mock, raising=False)
    return hub


@pytest.fixture(scope="module")
def pipeline(aquarius_run):
    return AquariusPipeline.from_pretrained(aquarius_run, "dense")


def draw(pipeline):
    return pipeline("a photo of a 01", generator=seeded(), output_type="pt").images


def test_diffusers_opens_a_saved_folder_and_passes_its_arguments_on(pipeline):
    pipeline.save_pretrained("saved")
    opened = DiffusionPipeline.from_pretrained("saved", trust_remote_code=True, backend="dense")
    assert type(opened) is AquariusPipeline
    assert torch.equal(draw(opened), draw(pipeline))
    options = {"trust_remote_code": True, "backend": "unpack", "torch_dtype": torch.bfloat16}
    half = DiffusionPipeline.from_pretrained("saved", **options)
    assert (half.dtype, half.unet.backend) == (torch.bfloat16, "unpack")


def test_the_card_is_the_hub_s_form_and_tells_the_file_s_facts(pipeline, aquarius_run):
    pipeline.save_pretrained("saved")
    card = huggingface_hub.ModelCard.load("saved/README.md")
    assert (card.data.pipeline_tag, card.data.license) == ("text-to-image", None)
    size = f"{Path('saved/unet.safetensors').stat().st_size / 1e6:.2f} MB"
    for fact in (size, "8 × 8 px", "| Training steps | 30 |", "Ternary", "2 steps of"):
        assert fact in card.text
    assert str(aquarius_run.parent) not in card.content


def test_a_push_sends_our_files_alone_and_both_libraries_open_them_by_id(pipeline, hub):
    for private in ("model/notes.txt", "model/text_encoder/secret.json"):
        Path(private).parent.mkdir(exist_ok=True)
        Path(private).write_text("mine")
    options = {"token": "key", "commit_message": "First", "create_pr": True}
    pipeline.save_pretrained("model", push_to_hub=True, private=True, **options)
    created = {"repo_id": "model", "private": True, "token": "key", "exist_ok": True}
    assert hub.calls["create_repo"] == created
    assert hub.calls["upload_folder"].items() >= {"repo_id": "me/model", **options}.items()
    left = {Path(name).name for name in names_in("model") - names_in("hub")}
    assert left == {"notes.txt", "secret.json", ".discreta"}
    assert 'from_pretrained("me/model")' in Path("hub/README.md").read_text()

    opened = DiffusionPipeline.from_pretrained("me/model", trust_remote_code=True, backend="dense")
    assert hub.calls["snapshot_download"]["revision"] == COMMIT
    assert torch.equal(draw(opened), draw(pipeline))
    shutil.rmtree("cache")
    assert torch.equal(draw(AquariusPipeline.from_pretrained("me/model", "dense")), draw(pipeline))
    opened.save_pretrained("hub")  # over a clone, which has no ledger


def test_a_readme_of_the_user_s_stays_both_here_and_on_the_hub(pipeline):
    pipeline.save_pretrained("model", push_to_hub=True)
    edited = {}
    for folder in ("model", "hub"):
        card = Path(folder, "README.md")
        edited[card] = card.read_text().replace("# A ternary", f"# My {folder}")
        card.write_text(edited[card])
    with pytest.warns(UserWarning, match="is yours, so it is not uploaded"):
        pipeline.save_pretrained("model", push_to_hub=True)
    pipeline.push_to_hub("me/model")
    assert {card: card.read_text() for card in edited} == edited


def test_a_packed_model_is_pushed_alone_with_a_card(pipeline):
    pipeline.unet.save_pretrained("unet", push_to_hub=True, repo_id="me/model")
    assert names_in("hub") == {"unet.safetensors", "README.md"}
    assert 'load_packed("me/model")' in Path("hub/README.md").read_text()
    pipeline.unet.push_to_hub("me/model", subfolder="second")
    assert load_packed("me/model/second").config == pipeline.unet.config


def test_what_is_meant_to_be_private_is_not_sent_to_a_public_repository(pipeline, hub):
    hub.private = False
    with pytest.raises(DiscretaError, match="exists and is public"):
        pipeline.push_to_hub("me/model", private=True)
    assert not names_in("hub")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "fp16"}, "takes no variant='fp16'"),
        ({"safe_serialization": False}, "takes no safe_serialization"),
        ({"repo_id": "me/model"}, "add push_to_hub=True"),
        ({"push_to_hub": True, "privat": True}, "unknown argument 'privat'"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_first(pipeline, hub, options, message):
    for model in (pipeline, pipeline.unet):
        with pytest.raises(DiscretaError, match=message):
            model.save_pretrained("saved", **options)
    assert not Path("saved").exists()
    assert not hub.calls
