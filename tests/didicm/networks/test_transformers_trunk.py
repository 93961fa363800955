import shutil

import pytest
import torch
import transformers
from backbone_families import try_transformers
from safetensors.torch import load_file, save_file

from discreta import DiscretaError, didicm
from discreta.didicm.networks.backbones import build_network

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = {**SIZES, "patch_size": 4, "image_size": 12}
MODELS = {
    "dinov2": ("Dinov2Model", VIT),
    "dinov2 with a head": ("Dinov2ForImageClassification", VIT),
    "dinov2 of another kind": ("Dinov2Model", {**VIT, "use_swiglu_ffn": True}),
    "vit": ("ViTForImageClassification", {**VIT, "intermediate_size": 8}),
    "resnet": ("ResNetModel", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
}
CONFIG = didicm.Config(model={"backbone": "./theirs", "pretrained": True}, data={"image_size": 20})


def write(name):
    kind, sizes = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    model = kind(kind.config_class(**sizes)).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained("theirs")
    return model.base_model


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_gives_the_library_s_features_without_the_backbone_s_folder(name):
    images = torch.randn(2, 3, 20, 20)
    output = write(name)(images, **({"interpolate_pos_encoding": True} if name == "vit" else {}))
    tokens = output.last_hidden_state
    didicm.Classifier(build_network(CONFIG.model, 2, 20), ["a", "b"], CONFIG).save("model")
    shutil.rmtree("theirs")
    found = didicm.Classifier.load("model", "cpu").network.encode(images)
    if name == "resnet":
        torch.testing.assert_close(found, tokens.mean((2, 3)))
    elif name == "vit":
        torch.testing.assert_close(found, tokens[:, 0])
    else:
        torch.testing.assert_close(found, torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


def test_dinov2_reads_all_of_a_wide_image_and_averages_its_central_square():
    images = torch.randn(2, 3, 8, 16)
    tokens = write("dinov2")(images).last_hidden_state
    centre = tokens[:, [2, 3, 6, 7]].mean(1)  # of two rows of four, after the class token
    found = build_network(CONFIG.model, 2, 8).encode(images)
    torch.testing.assert_close(found, torch.cat([tokens[:, 0], centre], 1))


@pytest.mark.parametrize("name", ["dinov2", "dinov2 of another kind"])
def test_a_backbone_with_a_weight_missing_is_refused(name):
    write(name)
    weights = load_file("theirs/model.safetensors")
    del weights["layernorm.bias"]
    save_file({k: v.clone() for k, v in weights.items()}, "theirs/model.safetensors")
    with pytest.raises(DiscretaError, match=r"lacks weights: layernorm\.bias"):
        build_network(CONFIG.model, 2, 20)


FAMILIES = {
    "beit": VIT,
    "dinov2_with_registers": VIT,
    "ijepa": VIT,
    "vit_mae": VIT,
    "mobilevit": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [4] * 6 + [24]},
    "segformer": {"hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_features_are_those_of_the_model_s_own_classifier_and_all_weights_train(family):
    try_transformers(family, **FAMILIES[family])


def test_a_classifier_s_own_norm_may_be_missing_from_a_bare_model_s_files():
    config = transformers.PoolFormerConfig(depths=[1] * 4, hidden_sizes=[8] * 4)
    model = transformers.PoolFormerModel(config).eval()
    model.save_pretrained("theirs")
    images = torch.randn(2, 3, 64, 64)
    expected = torch.nn.functional.group_norm(model(images).last_hidden_state, 1).mean((2, 3))
    torch.testing.assert_close(build_network(CONFIG.model, 2, 64).eval().encode(images), expected)
