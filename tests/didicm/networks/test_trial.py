import copy
from pathlib import Path

import pytest
import timm
import torch
import transformers
from backbone_families import tried, try_timm
from support import didicm_config

from discreta import DiscretaError, didicm
from discreta.didicm.config import ModelSection
from discreta.didicm.networks.backbones import build_network, try_out

VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}


@pytest.mark.parametrize("name", ["test_convnext", "test_mambaout", "test_vit"])
def test_a_timm_backbone_keeps_its_features_and_hears_the_label_at_every_stage(name):
    try_timm(name, "all")


def test_a_backbone_that_never_calls_its_stages_is_refused_before_anything_is_written(classes):
    keys = {"backbone": "coat_lite_tiny", "conditioning": "all", "width": None}
    with pytest.raises(DiscretaError, match=r"never calls its stage.*conditioning=head"):
        didicm.train(didicm_config(Path("run"), classes, {"model": keys, "data.image_size": 32}))
    assert not list(Path().glob("run/*.*"))


def test_a_stage_whose_channels_lie_on_another_axis_is_refused():
    model = ModelSection(backbone="test_mambaout", conditioning="all")
    network = build_network(model, 2, 32)
    network.channels_first = not network.channels_first
    with pytest.raises(DiscretaError, match=r"does not give the \d+ channels"):
        try_out(network, model, 32)


def test_a_backbone_that_draws_at_random_is_refused_unless_its_run_has_begun():
    transformers.ViTMAEConfig(**VIT, intermediate_size=8, image_size=16).save_pretrained("mae")
    model = ModelSection(backbone="./mae", pooling="all_tokens")
    network = build_network(model, 2, 16)
    try_out(network, model, 16, is_new=False)
    with pytest.raises(DiscretaError, match="changes from one pass to the next"):
        try_out(network, model, 16)


def test_a_size_that_the_backbone_cannot_take_is_refused():
    transformers.ConvNextConfig(hidden_sizes=[4] * 4, depths=[1] * 4).save_pretrained("theirs")
    with pytest.raises(DiscretaError, match=r"fails on an image of 8 px.*data\.image_size"):
        tried(8, backbone="./theirs")


def test_the_unused_parameters_are_frozen_and_no_others():
    transformers.Dinov2WithRegistersConfig(**VIT, image_size=8).save_pretrained("theirs")
    parameters = tried(8, backbone="./theirs").network.named_parameters()
    assert [name.split(".")[-1] for name, p in parameters if not p.requires_grad] == ["mask_token"]


def test_a_trial_changes_no_weight_statistic_mode_or_random_state():
    model = ModelSection(backbone="test_resnet")
    network = build_network(model, 2, 32)
    before, state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    try_out(network, model, 32)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(part.training for part in network.modules())
    assert all(parameter.grad is None for parameter in network.parameters())


def test_a_stem_with_a_strided_convolution_of_one_pixel_trains_and_keeps_its_features():
    network = tried(64, backbone="fastvit_t8").network  # torch's own backward pass would crash
    stock = timm.create_model("fastvit_t8", num_classes=0).eval()
    stock.load_state_dict(network.trunk.state_dict())
    images = torch.randn(2, 3, 63, 63)
    torch.testing.assert_close(network.trunk.stem(images), stock.stem(images))
