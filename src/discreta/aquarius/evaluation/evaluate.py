"""Evaluating a finished model: its data found again, and every score that can be had for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from discreta.aquarius.config import Config
from discreta.aquarius.data.splits import Splits, make_splits
from discreta.aquarius.evaluation.copying import Neighbours, find_neighbours
from discreta.aquarius.evaluation.distances import (
    Comparison,
    check_enough,
    compare,
    sample_captions,
)
from discreta.aquarius.evaluation.inception import InceptionJudge
from discreta.aquarius.evaluation.judges import FeatureJudge, LabelJudge
from discreta.aquarius.evaluation.metrics import FEWEST_PAIRS
from discreta.aquarius.evaluation.scoring import (
    GRID_MOST,
    ClipTest,
    class_prompts,
    generate,
    grid_prompts,
    prompt_agreement,
)
from discreta.aquarius.evaluation.seen import inherited, trained_on, training_splits, without_seen
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.console import note
from discreta.data.captioned import Captioned
from discreta.data.content import same_data
from discreta.errors import DiscretaError
from discreta.files import PathLike

T = TypeVar("T")
_MOST_FOR_FID = 50_000


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    images: list[Image.Image]
    """The first few samples."""
    prompts: list[str]
    neighbours: Neighbours | None


@dataclass(frozen=True)
class _Asked:
    """What the user named. A judge that is named must be had, and another may be left out."""

    count: int | None
    clip_model: str | None
    feature_model: str | None
    inception: InceptionJudge | None

    def count_or(self, usual: int) -> int:
        """Return the samples of a score that is no distance. The count for FID would swamp it."""
        count = self.count or usual
        return min(count, usual) if self.inception else count


def evaluate(
    pipeline: AquariusPipeline,
    data: str | None = None,
    count: int | None = None,
    clip_model: str | None = None,
    feature_model: str | None = None,
    *,
    run: Path | None = None,
    overrides: Sequence[str] = (),
    fid: bool = False,
    inception_weights: PathLike | None = None,
    **options: Any,
) -> Evaluation:
    """Evaluate a packed model on `data`, which `overrides` say how to read, or else on its own.

    `run` is the folder that the model lies in, if any. With `fid` or `inception_weights`, the
    distances are taken as in papers: by default with a sample for each held-out image.
    """
    inception = None
    if fid or inception_weights:
        inception = InceptionJudge(inception_weights, pipeline.device)
    training = pipeline.encoders.training
    config = Config.from_stored(training.get("config", {}))
    own: Splits | None
    is_held_out = True
    if data:
        config = config.model_copy(update={"data": config.data.for_other_data(overrides)})
        config = config.updated({"data.path": data, "data.unseen_classes": []})
        given = make_splits(config)
        own = given  # the model's own data may have moved there
        if not same_data(training.get("data_fingerprint"), given.fingerprint()):
            own = _if_possible("copying check", lambda: training_splits(training))
        seen = trained_on(run, own) | inherited(run, read_data=True)
        is_held_out = seen.is_complete
        splits = without_seen(given.whole(), seen)
    elif overrides:
        raise DiscretaError(f"'{overrides[0]}' says how to read --data, which is not given")
    else:
        own = training_splits(training)
        splits = without_seen(own, inherited(run, read_data=False))
    asked = _Asked(count, clip_model, feature_model, inception)
    measured, images, prompts = _measure(pipeline, splits, config, asked, **options)
    metrics = {"backend": pipeline.unet.backend, "split": splits.final_name, **measured}
    metrics["held_out"] = is_held_out
    shown = min(GRID_MOST, len(images), len(prompts))
    neighbours = None
    if own:
        neighbours = find_neighbours(images[:shown], own.train, own.final, crop=config.data.crop)
        metrics |= neighbours.metrics
    return Evaluation(metrics, images[:shown], prompts[:shown], neighbours)


def own_prompts(training: Mapping[str, Any]) -> list[str]:
    """Return the prompts of the run's sample grids, or none if they came from data that is gone."""
    config = Config.from_stored(training.get("config", {}))
    if config.evaluation.prompts or training.get("data_fingerprint") is None:
        return config.evaluation.prompts
    splits = _if_possible("example prompts", lambda: make_splits(config))
    return grid_prompts(config.evaluation, config.data, splits) if splits else []


def _if_possible(what: str, make: Callable[[], T], is_demanded: bool = False) -> T | None:
    try:
        return make()
    except DiscretaError as error:
        if is_demanded:
            raise
        note(f"no {what}: {error}")
        return None


def _measure(
    pipeline: AquariusPipeline, splits: Splits, config: Config, asked: _Asked, **options: Any
) -> tuple[dict[str, Any], list[Image.Image], list[str]]:
    """Return the scores, and some samples with their prompts. Every judge is found first."""
    settings = config.evaluation
    data = splits.final
    labelled = None if asked.clip_model or asked.feature_model else splits.labelled
    comparisons = []
    if asked.inception or not labelled:
        comparisons = _comparisons(pipeline, data, config, asked)
    clip = None if labelled else _clip_test(pipeline, data, config, asked)
    if not (labelled or comparisons or clip) and len(data) >= FEWEST_PAIRS:
        raise DiscretaError(
            "neither score of captioned data can be had, for the reasons above; "
            "--feature-model and --clip-model take the folder of a downloaded model"
        )
    measured: dict[str, Any] = {}
    images: list[Image.Image] = []
    prompts: list[str] = []
    if comparisons:
        keep = max(GRID_MOST, len(clip.captions) if clip else 0)
        measured, images = compare(comparisons, pipeline, data, config.data.crop, keep, **options)
        prompts = sample_captions(data, len(images))
        if "kernel_distance" in measured:
            measured["kernel_distance_split"] = splits.final_name
    if clip:
        count = len(clip.captions)
        if prompts[:count] != clip.captions:
            images = generate(pipeline, clip.prompts, **options)
            prompts = clip.captions
        measured |= {"count": count, **clip.score(images[:count])}
    if labelled:
        real, held_out = labelled
        judge = LabelJudge(real, pipeline.settings.height, pipeline.device, config.data.crop)
        agreement, images = prompt_agreement(
            pipeline, judge, held_out, config.data, asked.count_or(settings.count), **options
        )
        return measured | agreement, images, class_prompts(real.classes, config.data)
    if not images:  # there are too few real images for any score
        prompts = grid_prompts(settings, config.data, splits)
        images = generate(pipeline, pipeline.encode_prompt(prompts), **options)
        measured = {"count": len(images)}
    return measured, images, prompts


def _comparisons(
    pipeline: AquariusPipeline, data: Captioned, config: Config, asked: _Asked
) -> list[Comparison]:
    held_out = min(len(data), _MOST_FOR_FID)
    count = asked.count or (held_out if asked.inception else config.evaluation.count)

    def in_features() -> list[Comparison]:
        check_enough("kernel_distance", data, count)
        name = asked.feature_model or config.evaluation.feature_model
        pairs = min(count, len(data))
        return [Comparison(FeatureJudge(name, pipeline.device), pairs, pairs)]

    found = []
    if asked.inception:
        check_enough("FID", data, count)
        found.append(Comparison(asked.inception, count, held_out))
    return found + (_if_possible("kernel_distance", in_features, bool(asked.feature_model)) or [])


def _clip_test(
    pipeline: AquariusPipeline, data: Captioned, config: Config, asked: _Asked
) -> ClipTest | None:
    name = asked.clip_model or config.evaluation.clip_model
    count = asked.count_or(config.evaluation.clip_captions)
    return _if_possible(
        "clip_ratio", lambda: ClipTest(pipeline, data, name, count), bool(asked.clip_model)
    )
