import argparse
import math

import pytest
import torch
import torch.nn.functional as F
from support import picture
from timm.data import create_transform

from discreta import DiscretaError, didicm
from discreta.didicm.networks.authors import import_checkpoint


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


def test_an_import_keeps_the_stored_preprocessing_schedule_and_sampler(cli):
    weights, inputs = {}, (torch.randn(1, 3, 40, 40), torch.tensor([0]), torch.ones(1))
    authors_style_run(weights, *inputs, (2, 2, 2, 2), 2)
    theirs = {
        "img_size": 20,
        "input_size": None,
        "crop_pct": 0.95,
        "mean": [0.5],
        "std": [0.1, 0.2, 0.3],
    }
    theirs |= {"interpolation": "bilinear", "diffusion_noise": "geometric", "diffusion_steps": 3}
    theirs |= {"diffusion_sampler": "cp", "diffusion_sampler_kwargs": {"mode": "max"}}
    torch.save({"state_dict": weights, "args": argparse.Namespace(**theirs)}, "last.pth.tar")
    assert cli("didicm", "import", "last.pth.tar", "--out", "model")[0] == 0
    classifier, image = didicm.Classifier.load("model", "cpu"), picture(0, (53, 31))
    prepare = create_transform(
        20, crop_pct=0.95, mean=[0.5] * 3, std=theirs["std"], interpolation="bilinear"
    )
    with torch.no_grad():
        expected = didicm.sample_cp(
            lambda _, label, noise: classifier.network(prepare(image)[None], label, noise),
            1,
            5,
            schedule=didicm.GeometricSchedule(sigma_max=1),
            steps=3,
            solver="euler",
            start=1,
            label_choice="argmax",
        )
    assert classifier.predict_proba([image]) == pytest.approx(expected.probs.numpy(), abs=1e-5)


def test_a_pickle_with_code_in_it_is_refused():
    torch.save({"state_dict": {}, "call": print}, "a.pth.tar")
    with pytest.raises(DiscretaError, match="more than weights"):
        import_checkpoint("a.pth.tar")
