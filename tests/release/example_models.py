"""Tiny random models in the place of other people's, under the names that the pages give them."""

import argparse
import json
import runpy
import shutil
import string
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

_COMMIT = "0" * 40
_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VIT = {**_SIZES, "patch_size": 7, "image_size": 28}


def write_models(checkout):
    """`checkout` is that of release 9cb83d5, whose own tests know the foreign formats."""
    import timm
    import transformers

    for folder, kind in [
        (_on_hub("facebook/dinov2-small"), transformers.Dinov2Model),
        (Path("registers"), transformers.Dinov2WithRegistersModel),
        (Path("beit"), transformers.BeitModel),
    ]:
        _write_backbone(folder, kind(kind.config_class(**_VIT)))
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, _on_hub("timm/test_resnet.r160_in1k") / "model.safetensors")
    for name in (
        "sentence-transformers/all-MiniLM-L6-v2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Qwen/Qwen3.5-0.8B",
    ):
        _write_text_encoder(_on_hub(name))
    _write_vae(Path("vae"))
    _write_vae(_on_hub("stabilityai/sd-vae-ft-mse"))

    def names_in(file):
        return runpy.run_path(f"{checkout}/tests/{file}")

    folders = [str(checkout / name) for name in ("tests", "benchmarks")]
    with mock.patch.object(sys, "path", [*folders, *sys.path]):
        _write_pipelines(names_in("aquarius/conversion/test_convert.py"))
        _write_original(names_in("aquarius/storage/test_model_file.py"))
        _write_authors(names_in("didicm/networks/test_authors.py"))
    _write_lora(Path("sketch.safetensors"))
    _write_lora(_on_hub("someone/night-lora") / "pytorch_lora_weights.safetensors")


def _on_hub(name):
    """Return the folder for a repository's files, in the layout of the hub's cache."""
    repository = Path("hub", f"models--{name.replace('/', '--')}")
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(_COMMIT)
    (folder := repository / "snapshots" / _COMMIT).mkdir(parents=True)
    return folder


def _write_backbone(folder, model):
    for parameter in model.parameters():  # norms and registers begin as if they were not there
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 28},
        "crop_size": {"height": 28, "width": 28},
        "image_mean": [0.5, 0.4, 0.3],
        "image_std": [0.2, 0.3, 0.4],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def _write_text_encoder(folder):
    import transformers

    letters = string.ascii_lowercase + string.digits + string.punctuation
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "picture", *letters]
    words += [f"##{letter}" for letter in letters]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=512).save_pretrained(folder)
    config = transformers.BertConfig(vocab_size=len(words), intermediate_size=32, **_SIZES)
    transformers.BertModel(config).save_pretrained(folder)


def _write_vae(folder):
    from diffusers import AutoencoderKL

    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=(8, 8, 8),
        norm_num_groups=4,
    ).save_pretrained(folder)


def _write_pipelines(tests):
    from discreta import aquarius

    shutil.copytree(tests["ddpm"]("ddpm"), _on_hub("google/ddpm-cifar10-32"), dirs_exist_ok=True)
    unet = tests["stable_diffusion"]("sd", "epsilon").unet
    on_hub = _on_hub("stable-diffusion-v1-5/stable-diffusion-v1-5")
    shutil.copytree("sd", on_hub, dirs_exist_ok=True)
    aquarius.save_packed(aquarius.make_lowbit(unet, skip=["conv_in"]), "sd15.safetensors")


def _write_original(tests):
    name = "aquarius_ternary_step260000_base3.safetensors"
    tests["write_as_the_original"](tests["saved"](), "ternary", "b3", name)


def _write_authors(tests):
    weights = {}
    inputs = torch.randn(2, 3, 32, 32), torch.tensor([4, 1]), torch.tensor([0.2, 5])
    tests["authors_style_run"](weights, *inputs, (2, 2, 2, 2), 2)
    content = {"state_dict": weights, "args": argparse.Namespace(input_size=[3, 32, 32])}
    torch.save(content, "model_best.pth.tar")


def _write_lora(path):
    """Write a LoRA that fits a UNet of `model.channels=[32]`."""
    layer = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
    factors = {"lora_A": torch.randn(2, 32), "lora_B": torch.randn(32, 2)}
    save_file({f"{layer}.{name}.weight": factor for name, factor in factors.items()}, path)
