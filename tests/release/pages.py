"""The examples on a release's pages, cut down to what a laptop does in seconds."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from functools import cache

from release.releases import COMMITS, git

_FOR_DEVELOPERS = ("docs/architecture.md", "docs/benchmarks.md")
_BLOCK = re.compile(r"^ *```(\w+)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_NOT_OURS = ("pip ", "apt-get ", "make ", "tensorboard ", "first=$(scontrol ", "python -m http")

_SHORTER_CODE = {
    r'"(steps|count)": \d+': r'"\1": 2',
    r"num_inference_steps=\d+": "num_inference_steps=2",
    r"(height|width)=\d+": r"\1=16",
    r'"cuda"': '"cpu"',
    r"\(224, 224\)": "(28, 28)",  # the side of the backbone that stands in for DINOv2
    r'"resnet18"': '"test_resnet"',
}
_SHORTER_LINE = {
    r"^(srun )?torchrun .* -m discreta ": "discreta ",
    r"(?<=[= ])/(data|shared)/": "",
    r"train\.steps=(\d)\d{3}": r"train.steps=\1",
    r"train\.minutes=\d+": "train.minutes=0.01",
    r"train\.epochs=\d+": "train.epochs=1",
    r"data\.image_size=\d+": "data.image_size=16",
    r"--port \d+": "",
}
_DRAWING = "train.batch_size=4 sampling.steps=2 evaluation.count=4"
_FURTHER_WORDS = {
    r"(train|distill|convert)(?!.* train\.(steps|minutes|epochs)=)": "train.steps=2",
    r"didicm train.*(didirn18|imagenet_)": "model.width=4 data.image_size=16 train.batch_size=6",
    r"didicm train --config finetune": "model.backbone=test_resnet.r160_in1k",
    r"aquarius train": f"{_DRAWING} model.channels=[32]",
    r"aquarius train --config (folder|coco)": "data.image_size=16 data.min_side=16 "
    "data.bucket_step=8 evaluation.track_clip=false",
    r"aquarius train --config coco": "latents.vae=stabilityai/sd-vae-ft-mse",
    r"aquarius distill": "train.batch_size=4 teacher.steps=2",
    r"aquarius convert": f"{_DRAWING} train.accumulation=1 teacher.steps=2 conversion.samples=8 "
    "conversion.calibration=8",
    r"aquarius serve": "--port 0",
}


@dataclass(frozen=True)
class Example:
    place: str
    language: str
    text: str

    @property
    def code(self):
        return _shortened(self.text, _SHORTER_CODE)

    @property
    def commands(self):
        """The words of each line that runs Discreta, or a script that it wrote."""
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        ours = [line for line in lines if line and not line.startswith(("#", *_NOT_OURS))]
        return [_words(line) for line in ours]


def _shortened(text, changes):
    for pattern, shorter in changes.items():
        text = re.sub(pattern, shorter, text)
    return text


def _words(line):
    line = _shortened(line, _SHORTER_LINE)
    program, *words = shlex.split(line.partition(" > ")[0], comments=True)
    assert program in ("discreta", "python"), f"what should be done with `{line}`?"
    for pattern, further in _FURTHER_WORDS.items():
        if re.match(rf"discreta (\w+ )?{pattern}", line):
            words += further.split()
    return words


@cache
def pages(commit):
    """Return the text of each page for users."""
    names = git("ls-tree", "--name-only", commit, "README.md", "docs/").decode().split()
    names = [name for name in names if name.endswith(".md") and name not in _FOR_DEVELOPERS]
    return {name: git("show", f"{commit}:{name}").decode() for name in names}


def examples(*languages):
    """Return the blocks of all releases. One that several share is named after the last."""
    found = {}
    for commit in COMMITS:
        for name, page in pages(commit).items():
            for block in _BLOCK.finditer(page):
                line = page.count("\n", 0, block.start()) + 1
                place = f"{commit}-{name.removeprefix('docs/')}-{line}"
                if block[1] in languages:
                    found[block[2]] = Example(place, block[1], textwrap.dedent(block[2]))
    assert found
    return list(found.values())
