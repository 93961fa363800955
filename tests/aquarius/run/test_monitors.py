import pytest
import torch
from support import TINY_UNET

from discreta import DiscretaError, aquarius
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.aquarius.run import monitors


def test_the_watch_counts_zero_and_flipped_codes():
    unet = aquarius.build_unet(**TINY_UNET)
    watch = monitors.CodeWatch(unet)
    assert watch.measure() == {"zero_share": pytest.approx(0.25, abs=0.01)}  # of uniform weights
    for parameter in unet.parameters():
        parameter.data.neg_()
    found = watch.measure()
    assert found["flip_share"] == pytest.approx(1 - found["zero_share"])


@pytest.mark.parametrize(
    ("layer", "factor", "finding"), [("conv_in", 1e6, "ran away"), ("conv_out", 0, "collapsed")]
)
@torch.no_grad()
def test_the_guards_stop_at_the_third_bad_check_in_a_row(layer, factor, finding):
    unet = aquarius.build_unet(**TINY_UNET)
    arguments = (4, 8, 8), Conditioning(torch.randn(1, 5, 32))
    good = monitors.probe(unet, *arguments)
    getattr(unet, layer).weight *= factor
    bad = monitors.probe(unet, *arguments)
    monitors.enforce_guards([bad, good, bad, bad])
    with pytest.raises(DiscretaError, match=finding):
        monitors.enforce_guards([good, bad, bad, bad])
