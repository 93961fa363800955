"""The command lines that write the examples, and that later resume them.

Each sets as few keys as it can afford to, so that a changed default has every chance to show.
Every release runs them, so they may use only what the oldest release offers.
"""

from dataclasses import dataclass

STOP = 2
"""The step at which each run is left half finished."""


@dataclass(frozen=True)
class Run:
    line: str
    end: int
    finishes: bool = True
    """False for a run of the default length, which would take minutes, and is stopped at `end`."""

    @property
    def model(self):
        return self.line.split()[0]

    def words(self, data):
        return [word.format(data=data) for word in self.line.split()] + ["device=cpu"]


_TINY = "text.encoder=seeded model.channels=[32] train.steps=4 train.batch_size=4"
RUNS = {
    "didicm-demo": Run("didicm train", 4, finishes=False),
    "didicm-recipe": Run("didicm train --config fashion_mnist data.path={data}/idx", 4, False),
    "didicm-folders": Run("didicm train data.path={data}/folders train.steps=4", 4),
    # Its 20 early epochs end after 5 steps, so the late ones are resumed too.
    "didicm-csv": Run("didicm train data.path={data}/table train.steps=7", 7),
    "didicm-paper": Run(
        "didicm train data.path={data}/classes model.conditioning=all model.width=8 "
        "optimizer.name=lamb train.steps=4",
        4,
    ),
    "didicm-cross-entropy": Run(
        "didicm train data.path={data}/classes model.objective=cross_entropy train.steps=3", 3
    ),
    "didicm-default-length": Run("didicm train data.path={data}/classes model.width=8", 3, False),
    "aquarius-demo": Run("aquarius train", 3, finishes=False),
    "aquarius-folders": Run(
        "aquarius train data.path={data}/folders text.encoder=seeded", 3, finishes=False
    ),
    "aquarius-ternary": Run(f"aquarius train data.path={{data}}/txt {_TINY}", 4),
    "aquarius-binary": Run(
        f"aquarius train data.path={{data}}/jsonl model.mode=binary diffusion.prediction=v {_TINY}",
        4,
    ),
    "aquarius-float": Run(f"aquarius train data.path={{data}}/txt model.mode=float {_TINY}", 4),
    "aquarius-latent": Run(
        "aquarius train data.path={data}/coco latents.vae={data}/vae data.image_size=24 "
        f"data.min_side=16 data.bucket_step=8 {_TINY}",
        4,
    ),
}
CLASSIFIERS = [name for name, run in RUNS.items() if run.finishes and run.model == "didicm"]
PIPELINES = [name for name, run in RUNS.items() if run.finishes and run.model == "aquarius"]

FILES = {
    "ternary": ("ended", "aquarius-ternary", []),
    "binary": ("ended", "aquarius-binary", []),
    "float": ("ended", "aquarius-float", []),
    "compact": ("ended", "aquarius-ternary", ["--compact"]),
    "quantized": ("ended", "aquarius-float", ["--mode", "ternary"]),
    "latent": ("ended", "aquarius-latent", []),
    "half-finished": ("stopped", "aquarius-demo", []),
}
"""What `pack` is given: the state and name of a run, and flags."""


def study_words(data):
    return ["didicm", "study", "--config", data / "study.yaml"]


def run_in(folder):
    """Return the one run that a command has made in its working folder."""
    (run,) = (folder / "runs").iterdir()
    return run
