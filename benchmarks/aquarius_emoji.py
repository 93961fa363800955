"""How often a run of the emoji recipe draws the skin tone that it is asked for.

A sample's tone is that of the nearest of the emoji's five real pictures, so chance is 20%.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from harness import hardware, print_table

from discreta.aquarius import AquariusPipeline, Config
from discreta.aquarius.data.splits import make_splits
from discreta.aquarius.encoders.codec import to_tensor
from discreta.aquarius.evaluation.report import write_grid
from discreta.aquarius.evaluation.scoring import generate
from discreta.data.layouts.emoji import TONE, TONES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--picture", type=Path, default=Path("emoji.png"))
    options = parser.parse_args()
    pipeline = AquariusPipeline.from_pretrained(options.run)
    splits = make_splits(Config.load(options.run / "config.yaml"))
    size, real = (pipeline.settings.width, pipeline.settings.height), defaultdict(dict)
    for split in (splits.train, splits.validation, splits.final):
        for (name,), row in zip(split.captions, split.rows, strict=True):
            if len(tones := TONE.findall(name)) == 1:
                real[TONE.sub("{}", name)][tones[0]] = split.images.load(int(row))
    trained, unseen = ([name for (name,) in s.captions] for s in (splits.train, splits.final))
    siblings = [TONE.sub(tone, name) for name in unseen for tone in TONES]
    seen = [name for name in siblings if name in set(trained)]
    rows = []
    for kind, names in {"held out": unseen * 3, "seen, of the same emoji": seen}.items():
        errors = []
        for name, image in zip(
            names, generate(pipeline, pipeline.encode_prompt(names)), strict=True
        ):
            five = to_tensor([real[TONE.sub("{}", name)][tone] for tone in TONES], size)
            nearest = int((five - to_tensor([image], size)).square().sum((1, 2, 3)).argmin())
            errors.append(abs(nearest - TONES.index(TONE.findall(name)[0])))
        rows.append(
            [kind, len(names), *(f"{np.mean(np.less_equal(errors, n)):.1%}" for n in (0, 1))]
        )
    print(hardware(torch.device("cpu")))
    print_table(["", "samples", "the right tone", "or the next to it"], rows)

    # The prompts are drawn at random, and each gets one sample.
    chance = np.random.default_rng(0)
    shown = {"seen": chance.choice(trained, 20, False), "UNSEEN": chance.choice(unseen, 10, False)}
    prompts = [str(name) for names in shown.values() for name in names]
    titles = [f"{kind}: {name}" for kind, names in shown.items() for name in names]
    write_grid(
        options.picture, generate(pipeline, pipeline.encode_prompt(prompts)), titles, lines=5
    )


if __name__ == "__main__":
    main()
