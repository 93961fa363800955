"""The one place where the keys under `teacher` choose what a run does."""

from discreta.aquarius.config import Config, ConversionSection, TeacherSection
from discreta.aquarius.migrations import EARLIER_DEFAULTS
from discreta.aquarius.run.distilling import DISTILLING
from discreta.aquarius.run.matching import MATCHING
from discreta.aquarius.run.task import Workflow
from discreta.errors import DiscretaError


def choose_workflow(config: Config) -> Workflow:
    if config.teacher.path and config.teacher.goal == "outputs":
        return MATCHING
    if _sets_conversion(config):
        raise DiscretaError("the keys under conversion are for `convert`")
    if config.teacher.path:
        return DISTILLING
    if config.teacher != TeacherSection():
        raise DiscretaError("the keys under teacher need teacher.path; see `distill`")
    return Workflow()


def _sets_conversion(config: Config) -> bool:
    """A stored config has every key, with the default of its time."""
    return any(
        value not in (default, EARLIER_DEFAULTS.get(f"conversion.{key}", default))
        for (key, value), (_, default) in zip(config.conversion, ConversionSection(), strict=True)
    )
