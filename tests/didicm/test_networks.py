import argparse
import math

import pytest
import timm
import torch
import torch.nn.functional as F
from support import seeded

from discreta import DiscretaError, didicm
from discreta.didicm.authors import import_checkpoint
from discreta.didicm.backbones import build_network
from discreta.didicm.config import ModelSection
from discreta.didicm.inference import posterior

COUNTS = {18: 12_110_760, 34: 22_462_056, 50: 27_705_384, 101: 48_977_960, 152: 66_633_768}


@pytest.mark.parametrize(("depth", "count"), COUNTS.items())
def test_parameter_counts_are_the_paper_s(depth, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in didicm.didirn(depth, num_classes=1000).parameters()) == count


@pytest.mark.parametrize("backbone", ["didirn8", "test_resnet", "test_vit"])
@pytest.mark.parametrize("conditioning", ["head", "all"])
@pytest.mark.parametrize("method", ["cp", "cl", "full"])
def test_cached_and_uncached_sampling_agree(backbone, conditioning, method):
    model = {"backbone": backbone, "conditioning": conditioning}
    config = didicm.Config(model=model, sampler={"method": method, "steps": 2, "start": 0.8})
    network = build_network(config.model, 4, 32).eval()
    for parameter in network.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    images = torch.randn(3, 3, 32, 32)
    options = config.sampler.model_dump(include={"steps", "start", "spacing", "floor"})
    with torch.no_grad():
        uncached = getattr(didicm, f"sample_{method}")(
            lambda rows, label, noise: network(images[rows], label, noise),
            *(3, 4),
            **options,
            **({"generator": seeded()} if method == "cl" else {}),
        )
        features = network.encode(images)
        scores = network(images, torch.tensor([[0, 1]] * 3), torch.ones(3, 2)).log_softmax(2)
    cached = posterior(didicm.Classifier(network, list("abcd"), config), features, seeded())
    torch.testing.assert_close(cached.probs, uncached.probs, rtol=0, atol=1e-4)
    assert not torch.allclose(scores[:, 0], scores[:, 1]), "the noisy label has no effect"


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "test_efficientnet"])
@pytest.mark.parametrize("conditioning", ["head", "all"])
def test_conditioning_leaves_a_timm_backbone_s_features_unchanged_at_first(backbone, conditioning):
    network = build_network(ModelSection(backbone=backbone, conditioning=conditioning), 4, 160)
    stock = timm.create_model(backbone, num_classes=0).eval()
    network.trunk.load_state_dict(stock.state_dict())
    images, seen = torch.randn(2, 3, 160, 160), []
    network.fc.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    network.eval()(images, torch.tensor([1, 2]), torch.tensor([0.1, 3.0]))
    torch.testing.assert_close(seen[0], stock(images))


def test_an_unknown_backbone_names_the_nearest():
    with pytest.raises(DiscretaError, match="did you mean 'didirn50'"):
        build_network(ModelSection(backbone="didirn51"), 4, 32)


def authors_style_run(w, x, label, noise, stages, convs):
    """Run DiDiRN from the paper's description, on weights `w` under the authors' names.

    A weight that is missing is made, so the first run also writes a checkpoint.
    """

    def get(name, *shape, base=0.0):
        return w.setdefault(name, base + 0.1 * torch.randn(shape))

    def linear(name, x, outputs):
        return F.linear(x, get(f"{name}.weight", outputs, x.shape[1]), get(f"{name}.bias", outputs))

    def conv_bn(conv, bn, x, outputs, kernel, stride=1):
        weight = get(f"{conv}.weight", outputs, x.shape[1], kernel, kernel)
        w[f"{bn}.num_batches_tracked"] = torch.tensor(1)
        bases = {"running_mean": 0, "running_var": 2, "weight": 1, "bias": 0}
        values = (get(f"{bn}.{key}", outputs, base=base) for key, base in bases.items())
        return F.batch_norm(F.conv2d(x, weight, None, stride, kernel // 2), *values)

    angles = noise[:, None] * 10_000 ** (-torch.arange(128) / 128)
    e = F.silu(linear("ff_emb.mlp.0", torch.cat([angles.cos(), angles.sin()], 1), 128))
    e = linear("ff_emb.mlp.2", e, 128) + get("label_embedder.weight", 5, 128)[label]
    x = F.max_pool2d(conv_bn("conv1", "bn1", x, 8, 3).relu(), 3, 2, 1)
    for stage, count in enumerate(stages):
        for index in range(count):
            at, width, h = f"layer{stage + 1}.{index}", 8 * 2**stage, x
            stride, outputs = 2 if stage and not index else 1, width * (4 if convs == 3 else 1)
            plan = [(width, 1, 1), (width, 3, stride), (outputs, 1, 1)]
            for n, shape in enumerate(plan if convs == 3 else [plan[1], (width, 3, 1)], 1):
                h = conv_bn(f"{at}.conv{n}", f"{at}.bn{n}", h.relu() if n > 1 else h, *shape)
            h = h + linear(f"{at}.emb_layers.1", F.silu(e), outputs)[:, :, None, None]
            affine = (get(f"{at}.out_layers.0.{key}", outputs) for key in ("weight", "bias"))
            h = F.silu(F.group_norm(h, math.gcd(32, outputs), *affine))
            if x.shape != h.shape:
                x = conv_bn(
                    f"{at}.skip_connection.0", f"{at}.skip_connection.1", x, outputs, 1, stride
                )
            x = (h + x).relu()
    return linear("fc", x.mean((2, 3)), 5)


@pytest.mark.parametrize(("stages", "convs"), [((2, 2, 2, 2), 2), ((3, 4, 6, 3), 3)])
def test_an_authors_checkpoint_imports_and_gives_the_described_output(stages, convs, cli):
    weights, inputs = {}, (torch.randn(2, 3, 40, 40), torch.tensor([4, 1]), torch.tensor([0.2, 5]))
    expected = authors_style_run(weights, *inputs, stages, convs)
    content = {
        "state_dict": {key: 0 * value for key, value in weights.items()},
        "state_dict_ema": {f"module.{key}": value for key, value in weights.items()},
        "args": argparse.Namespace(input_size=[3, 56, 56]),
    }
    torch.save(content, "last.pth.tar")
    assert cli("didicm", "import", "last.pth.tar", "--out", "model")[0] == 0
    classifier = didicm.Classifier.load("model", "cpu")
    torch.testing.assert_close(classifier.network(*inputs), expected, rtol=1e-3, atol=1e-4)
    assert (classifier.config.data.image_size, classifier.config.sampler.solver) == (56, "euler")


def test_a_pickle_with_code_in_it_is_refused():
    torch.save({"state_dict": {}, "call": print}, "a.pth.tar")
    with pytest.raises(DiscretaError, match="more than weights"):
        import_checkpoint("a.pth.tar")
