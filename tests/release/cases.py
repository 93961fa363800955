"""The command lines that write the runs, and that later resume them.

Each sets as few keys as it can afford to, so that a changed default has every chance to show.
"""

from dataclasses import dataclass

import pytest

FIRST = "4116d8d"
SECOND = "9cb83d5"
STOP = 2
"""The step at which each run is left half finished."""


@dataclass(frozen=True)
class Run:
    line: str
    end: int = 4
    finishes: bool = True
    """False for a run that is stopped at `end`, before its export and its report."""
    since: str = FIRST

    @property
    def ends_after(self):
        return None if self.finishes else self.end


_DIDICM = "didicm train device=cpu"
_SMALL = f"{_DIDICM} model.width=8"
_PHOTOS = f"{_DIDICM} --config photos"
_AQUARIUS = "aquarius train device=cpu"
_NARROW = f"{_AQUARIUS} model.channels=[32] train.batch_size=4"
_TINY = f"{_NARROW} text.encoder=seeded train.steps=4"
_CONVERT = (
    "aquarius convert {models}/%s --out runs/converted device=cpu train.steps=4 teacher.steps=2 "
    "conversion.samples=8 conversion.calibration=8 sampling.steps=2"
)
RUNS = {
    "didicm-demo": Run(_DIDICM, finishes=False),
    "didicm-recipe": Run(f"{_DIDICM} --config fashion_mnist data.path={{data}}/idx", 4, False),
    "didicm-folders": Run(f"{_DIDICM} data.path={{data}}/folders train.steps=4"),
    # Its 20 early epochs end after 5 steps, so the late ones are resumed too.
    "didicm-csv": Run(f"{_DIDICM} data.path={{data}}/table train.steps=7", 7),
    "didicm-paper": Run(
        f"{_SMALL} data.path={{data}}/classes model.conditioning=all optimizer.name=lamb "
        "train.steps=4"
    ),
    "didicm-cross-entropy": Run(
        f"{_DIDICM} data.path={{data}}/classes model.objective=cross_entropy train.steps=3", 3
    ),
    "didicm-default-length": Run(f"{_SMALL} data.path={{data}}/classes", 3, False),
    "didicm-wide": Run(f"{_SMALL} data.path={{data}}/wide", 3, False),
    "didicm-copies": Run(f"{_SMALL} data.path={{data}}/copies", 3, False),
    "didicm-spellings": Run(f"{_SMALL} data.path={{data}}/spellings", 3, False),
    "didicm-16-bit": Run(f"{_SMALL} data.path={{data}}/16-bit train.steps=3", 3),
    "didicm-unequal": Run(f"{_SMALL} data.path={{data}}/unequal train.steps=3", 3),
    "didicm-dataset": Run("{data}/script.py dataset", 3),
    "didicm-network": Run("{data}/script.py network", 3),
    "didicm-photos": Run(f"{_PHOTOS} data.path={{data}}/messy", 0, since=SECOND),
    "didicm-registers": Run(
        f"{_PHOTOS} data.path={{data}}/classes model.backbone={{models}}/registers", 0, since=SECOND
    ),
    "didicm-beit": Run(
        f"{_DIDICM} data.path={{data}}/classes model.backbone={{models}}/beit "
        "model.pretrained=true data.image_size=28 train.steps=3",
        3,
        since=SECOND,
    ),
    "didicm-finetune": Run(
        f"{_DIDICM} --config finetune data.path={{data}}/messy "
        "model.backbone=test_resnet.r160_in1k train.steps=4",
        since=SECOND,
    ),
    "didicm-continued": Run(
        f"{_DIDICM} data.path={{data}}/wide model.init_from={{didicm-csv}}", 3, False, SECOND
    ),
    "aquarius-demo": Run(_AQUARIUS, 3, False),
    "aquarius-folders": Run(
        f"{_AQUARIUS} data.path={{data}}/folders text.encoder=seeded", 3, False
    ),
    "aquarius-ternary": Run(f"{_TINY} data.path={{data}}/txt"),
    "aquarius-binary": Run(
        f"{_TINY} data.path={{data}}/jsonl model.mode=binary diffusion.prediction=v"
    ),
    "aquarius-float": Run(f"{_TINY} data.path={{data}}/txt model.mode=float"),
    "aquarius-latent": Run(
        f"{_TINY} data.path={{data}}/coco latents.vae={{models}}/vae data.image_size=24 "
        "data.min_side=16 data.bucket_step=8"
    ),
    "aquarius-long-captions": Run(f"{_NARROW} data.path={{data}}/long train.steps=4"),
    "aquarius-wide": Run(f"{_NARROW} data.path={{data}}/wide", 3, False),
    "aquarius-copies": Run(f"{_NARROW} data.path={{data}}/copies/train", 3, False),
    "aquarius-spellings": Run(f"{_NARROW} data.path={{data}}/spellings", 3, False),
    "aquarius-16-bit": Run(f"{_NARROW} data.path={{data}}/16-bit", 3, False),
    "aquarius-finetune": Run(
        f"{_AQUARIUS} --config finetune data.path={{data}}/long train.batch_size=4 "
        "model.init_from={aquarius-ternary}",
        3,
        False,
    ),
    # A ternary teacher would run on the native kernel, which a release's checkout has not built.
    "student": Run(
        "aquarius distill {aquarius-float} --out runs/student --steps 2 device=cpu "
        "train.steps=4 train.batch_size=4 teacher.steps=2",
        since=SECOND,
    ),
    "converted-ddpm": Run(_CONVERT % "ddpm", since=SECOND),
    "converted-sd": Run(_CONVERT % "sd" + " --prompts {data}/prompts.txt", since=SECOND),
}


def runs(*prefixes, where=lambda run: True):
    """Return a decorator that gives a test the `name` of each run that starts with a prefix."""
    chosen = [
        pytest.param(name, marks=pytest.mark.since(run.since))
        for name, run in RUNS.items()
        if name.startswith(prefixes or "") and where(run)
    ]
    assert chosen
    return pytest.mark.parametrize("name", chosen)


def run_in(folder):
    """Return the one run that a command has made in its working folder."""
    (run,) = (folder / "runs").iterdir()
    return run
