import json

import numpy as np
import pytest
from PIL import Image
from support import seeded

from discreta.aquarius import AquariusPipeline

EVERY_FLAG = (
    "--seed 5 --steps 3 --solver dpmpp_2m_sde --guidance-scale 2 --guidance-interval 400 999 "
    "--negative-prompt photo --height 12 --width 10"
)


@pytest.mark.filterwarnings("ignore:the text encoder does not know", "ignore:this model learned")
@pytest.mark.parametrize("flags", ["", EVERY_FLAG])
def test_a_png_from_sample_holds_enough_to_draw_it_again(aquarius_run, cli, flags):
    prompts = ["a 01", '猫 "café"']
    paths = cli("aquarius", "sample", aquarius_run, *prompts, "--batch-size", 1, *flags.split())[1]
    for prompt, path in zip(prompts, paths.splitlines(), strict=True):
        record = json.loads(Image.open(path).text["discreta"])
        assert (record["version"], record["prompt"], record["model"]["step"]) == (1, prompt, 30)
        assert None not in record["settings"].values()
        pipeline = AquariusPipeline.from_pretrained(
            aquarius_run, record["backend"], device=record["device"]
        )
        again = pipeline(prompt, generator=seeded(record["seed"]), **record["settings"]).images[0]
        assert np.array_equal(Image.open(path), again)
