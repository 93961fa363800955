from contextlib import contextmanager

import torch
from support import TINY_UNET

from discreta import aquarius
from discreta.aquarius.diffusion.cuda_graphs import GraphKeeper
from discreta.aquarius.diffusion.guidance import Guidance, guided_network
from discreta.aquarius.networks.conditioning import Conditioning


class FixedBatch:
    """Stands in for a keeper of CUDA graphs, which take the batch that they were lent for alone."""

    def __init__(self):
        self.replayed = []

    @contextmanager
    def lend(self, denoiser, sample):
        def replay(x, step):
            assert x.shape == sample.shape
            self.replayed.append((step, len(x)))
            return denoiser(x, step)

        yield replay


@torch.no_grad()
def test_guided_and_unguided_steps_each_replay_a_graph_of_their_own_batch():
    unet, graphs = aquarius.build_unet(**TINY_UNET).eval(), {1: FixedBatch(), 2: FixedBatch()}
    x, context, timesteps = torch.randn(3, 4, 4, 4), torch.randn(2, 3, 5, 32), [900, 500, 100]
    guidance = Guidance(4, (400, 600))
    with guided_network(
        unet, guidance, timesteps, x, [*map(Conditioning, context)], graphs
    ) as network:
        for step, (t, scale) in enumerate(zip(timesteps, [1, 4, 1], strict=True)):
            wanted, unwanted = (unet(x, t, text).sample for text in context)
            expected = unwanted + scale * (wanted - unwanted)
            torch.testing.assert_close(network(x, step), expected, rtol=0, atol=1e-4)
    assert [graphs[1].replayed, graphs[2].replayed] == [[(0, 3), (2, 3)], [(1, 6)]]


@torch.no_grad()
def test_a_unet_with_a_user_s_hook_is_never_replayed_as_a_graph():
    unet, calls = aquarius.build_unet(**TINY_UNET).eval(), []
    unet.mid_block.register_forward_hook(lambda *_: calls.append(1))
    x, context, graphs = torch.randn(1, 4, 4, 4), torch.randn(2, 1, 5, 32), {1: GraphKeeper()}
    with guided_network(
        unet, Guidance(1), [900, 100], x, [*map(Conditioning, context)], graphs
    ) as network:
        network(network(x, 0), 1)
    assert len(calls) == 2
