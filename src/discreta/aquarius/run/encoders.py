"""Which encoders a run uses: those that it names, those of an earlier model, or a seeded one."""

from pathlib import Path

from discreta.aquarius.config import INHERITED, SEEDED, Config
from discreta.aquarius.data.splits import Splits
from discreta.aquarius.encoders.seeded import extend_seeded_encoder, write_seeded_encoder
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.storage.frozen_encoders import PARTS, naming
from discreta.aquarius.storage.stored import StoredModel
from discreta.console import note
from discreta.data.captioned import caption_for
from discreta.errors import DiscretaError
from discreta.training.run_folder import folder_of, has_begun, read_record

Sources = dict[str, Source]
_TEXT = "text_encoder"


def find_encoders(config: Config, earlier: StoredModel | None) -> tuple[Config, Sources]:
    """Check, before any long work, that the encoders can be had, and name them in the config.

    A local one that came with `earlier` is called `inherited`: its folder may be a temporary one.
    """
    theirs = earlier.encoders.sources if earlier else {}
    if config.text.encoder is None and (not earlier or _TEXT in theirs):
        raise DiscretaError("text.encoder is null, which only an unconditional source's model is")
    sources = {part: source for part, source in theirs.items() if part not in PARTS}
    for part, (role, section, key) in PARTS.items():
        settings, given = getattr(config, section), theirs.get(part)
        name, revision = getattr(settings, key), settings.revision
        is_named = name not in (None, SEEDED) and key in settings.model_fields_set
        is_theirs = given and (not is_named or (given.folder and given.is_at(revision or "")))
        if name == INHERITED or is_theirs:
            sources[part] = _inherited(config, part, given)
        elif name not in (None, SEEDED):
            sources[part] = Source.find(role, name, revision)
        else:
            continue
        if sources[part].folder and (name == INHERITED or is_theirs):
            config = config.updated({section: {key: INHERITED, "revision": None}})
        else:
            config = config.updated(naming({part: sources[part]}))
    return config, sources


def _inherited(config: Config, part: str, given: Source | None) -> Source:
    """A run that resumes has its own copy, which may have more words than the earlier model's."""
    role, section, key = PARTS[part]
    copy = folder_of(config) / "model" / part
    if has_begun(folder_of(config)) and copy.is_dir():
        return Source.find(role, str(copy.absolute()))
    if given is None:
        raise DiscretaError(
            f"{section}.{key} is {INHERITED}, which needs a model.init_from with a {role}"
        )
    return given


def with_words(
    sources: Sources, config: Config, splits: Splits, scratch: Path, keeps_words: bool
) -> Sources:
    """Return `sources` with a seeded encoder, new or inherited, that knows the data's words."""
    data, given = config.data, sources.get(_TEXT)
    unseen = {caption_for(name, data.caption_template) for name in data.unseen_classes}
    captions = unseen.union(*splits.train.captions, *splits.validation.captions)
    if config.text.encoder == SEEDED:
        write_seeded_encoder(scratch, captions, config.seed)
    elif (
        given
        and config.text.encoder == INHERITED
        and not (keeps_words or has_begun(folder_of(config)))
        and extend_seeded_encoder(Path(given.name), scratch, captions, config.seed)
    ):
        note("the seeded text encoder gains the words of these captions")
    else:
        return sources
    return sources | {_TEXT: Source.find("text encoder", str(scratch))}


def recorded_revisions(config: Config, sources: Sources) -> dict[str, str]:
    """Return each encoder's revision, as the run's record has it if that means the same model."""
    recorded = read_record(folder_of(config))["identity"] if has_begun(folder_of(config)) else {}
    before = recorded.get("encoders", {})
    return {
        part: before[part] if part in before and source.is_at(before[part]) else source.revision
        for part, source in sources.items()
    }
