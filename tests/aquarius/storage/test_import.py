"""Importing pipelines whose denoisers are low-bit already, against diffusers on their source."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from aquarius import stand_ins
from aquarius.low_bit_stand_ins import ddpm, made_low_bit
from klein_stand_in import TINY, klein
from safetensors.torch import load_file, save_file

from discreta import aquarius
from discreta.aquarius.lowbit.backends import native
from discreta.aquarius.pipeline.stock import denoiser_of, draw, open_stock
from discreta.aquarius.storage import streamed
from discreta.aquarius.storage.weight_files import Weights
from discreta.errors import DiscretaError

SMALL = {"height": 16, "width": 16, "num_inference_steps": 2}
WEIGHTS = "diffusion_pytorch_model.safetensors"


def assert_same_weights(folder, model):
    packed = aquarius.load_packed(folder, "dense")
    found = packed.state_dict()
    assert all(torch.equal(found[key], value.float()) for key, value in model.state_dict().items())
    return packed


def pixels(pipeline, **settings):
    """Through the pipeline's own call, with few tokens."""
    generator = torch.Generator().manual_seed(0)
    options = SMALL | {"max_sequence_length": 16, "guidance_scale": 1.0} | settings
    return pipeline(prompt="a tree", generator=generator, output_type="np", **options).images


@pytest.fixture(scope="module")
def bonsai(tmp_path_factory):
    """A source in bf16, as the real one is, and its import. `pipeline` has it in float32."""
    folder = tmp_path_factory.mktemp("bonsai")
    pipeline = made_low_bit(klein(TINY)).to(torch.bfloat16)
    pipeline.save_pretrained(folder / "source")
    (folder / "source" / "LICENSE").write_text("terms")
    aquarius.import_pipeline(folder / "source", folder / "packed")
    pipeline.to(torch.float32)
    pipeline.text_encoder = transformers.Qwen3ForCausalLM.from_pretrained(
        folder / "source" / "text_encoder", dtype=torch.float32
    )
    return folder, pipeline


def test_diffusers_opens_an_import_as_the_pipeline_s_own_class_and_draws_its_pictures(bonsai):
    folder, source = bonsai
    expected = pixels(source)
    exact = aquarius.load_packed(folder / "packed", "dense")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder / "packed", transformer=exact)
    assert type(pipeline) is diffusers.Flux2KleinPipeline
    assert np.abs(pixels(pipeline) - expected).max() < 1e-5
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder / "packed", device_map="cpu")
    assert np.mean((pixels(pipeline) - expected) ** 2) < 1e-3  # 30 dB
    assert len(exact.file.blueprint.layers) == 14
    assert (folder / "packed" / "LICENSE").read_text() == "terms"


@pytest.mark.parametrize(
    ("build", "codes", "group", "dtype", "saving"),
    [
        (stand_ins.sdxl, (-1, 0, 1), 128, torch.float16, {"variant": "fp16"}),
        (stand_ins.sd3, (-1, 1), 64, torch.bfloat16, {"max_shard_size": "200KB"}),
        (ddpm, (-1, 1), 128, torch.float32, {"safe_serialization": False}),
        (ddpm, (-1, 0, 1), 24, torch.float32, {"variant": "bf16", "max_shard_size": "100KB"}),
    ],
)
def test_no_value_changes_however_the_source_is_saved(build, codes, group, dtype, saving):
    source = made_low_bit(build(), codes, group).to(dtype)
    source.save_pretrained("source", **saving)
    aquarius.import_pipeline("source", "packed")
    blueprint = assert_same_weights("packed", denoiser_of(source)).file.blueprint
    assert (blueprint.mode, blueprint.group_size) == ("ternary" if 0 in codes else "binary", group)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        "packed", **{part: None for part, value in source.components.items() if value is None}
    )
    (image,) = draw(pipeline, ["" if build is ddpm else "a"], [0], num_inference_steps=1)
    assert np.ptp(image) > 0


def test_the_earliest_layout_and_its_names_for_attention_are_read():
    source = made_low_bit(ddpm())
    source.save_pretrained("source")
    weights = load_file(f"source/unet/{WEIGHTS}")
    early = {
        k.replace("to_q", "query").replace("to_out.0", "proj_attn"): weights[k] for k in weights
    }
    assert early.keys() != weights.keys()
    save_file(early, f"source/{WEIGHTS}")
    for config in Path("source").glob("*/*config.json"):
        shutil.move(config, "source")
        shutil.rmtree(config.parent)
    aquarius.import_pipeline("source", "packed")
    assert_same_weights("packed", source.unet)
    assert len(draw(open_stock("packed"), ["", ""], [0, 1], num_inference_steps=1)) == 2


@pytest.mark.skipif(bool(native.library.obstacle()), reason="the kernel is not built")
def test_values_beyond_fp16_are_kept_and_computed_with():
    source = made_low_bit(ddpm()).to(torch.bfloat16)
    block = source.unet.mid_block.resnets[0]
    block.conv1.weight.data *= 2**-24
    block.norm1.weight.data *= 2**24
    source.save_pretrained("source")
    aquarius.import_pipeline("source", "packed")
    assert_same_weights("packed", source.unet)
    with pytest.warns(UserWarning, match="unpacked: mid_block.resnets.0.conv1$"):
        quick = aquarius.load_packed("packed", "native")
    x = torch.randn(1, source.unet.config.in_channels, 8, 8)
    expected = source.unet.float()(x, 5).sample
    assert (quick(x, 5).sample - expected).norm() < 0.05 * expected.norm()


def as_mlx(weights, bits, group, is_chosen):
    """Code i of a word is at bit i * bits, and a weight is its code * scale + bias."""
    packed, dense = dict(weights), dict(weights)
    for key in (key for key, value in weights.items() if value.ndim == 2 and is_chosen(key)):
        groups = weights[key].float().unflatten(1, (-1, group))
        largest = groups.abs().amax(2, keepdim=True)
        scales = (largest if bits == 2 else largest / 7).bfloat16()
        codes = ((groups + largest) / scales).nan_to_num().round()
        dense[key] = (codes * scales - largest).flatten(1)
        fields = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 32 // bits)
        words = (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(2, dtype=np.uint32)
        layer = key.removesuffix("weight")
        packed[key] = torch.from_numpy(words)
        packed[f"{layer}scales"] = scales[..., 0]
        packed[f"{layer}biases"] = -largest[..., 0].bfloat16()
    return packed, dense


def test_words_are_read_as_mlx_reads_them():
    """The expected codes are what `mlx.core.dequantize` 0.32.5 makes of these words."""
    words = torch.tensor([[0x9A241860, 0x01269058]], dtype=torch.uint32)
    half = torch.tensor([[0.5]])
    save_file({"a.weight": words, "a.scales": half, "a.biases": -half}, "model.safetensors")
    Path("quantization_config.json").write_text('{"group_size": 32}')
    codes = torch.tensor([[int(digit) for digit in "00210210012022120211001221201000"]])
    assert torch.equal(Weights.find(Path())["a.weight"], (codes - 1) / 2)


def test_mlx_s_files_give_the_same_denoiser_and_their_own_text_encoder(bonsai):
    root = Path(shutil.copytree(bonsai[0] / "source", "mlx"))
    (root / "model_index.json").write_text('{"_class_name": "Flux2KleinPipeline"}')
    denoiser = (root / "transformer").rename(root / "transformer-packed-mflux")
    packed, _ = as_mlx(load_file(denoiser / WEIGHTS), 2, 128, lambda key: "blocks" in key)
    save_file(packed, denoiser / WEIGHTS)
    text = (root / "text_encoder").rename(root / "text_encoder-mlx-4bit")
    packed, dense = as_mlx(load_file(text / "model.safetensors"), 4, 32, bool)
    save_file(packed, text / "model.safetensors")
    settings = {key: {"group_size": 32} for key in ("quantization", "quantization_config")}
    config = json.loads((text / "config.json").read_text())
    (text / "config.json").write_text(json.dumps(config | settings))
    aquarius.import_pipeline(root, "packed")
    assert_same_weights("packed", bonsai[1].transformer)
    pipeline = diffusers.DiffusionPipeline.from_pretrained("packed")
    found = pipeline.text_encoder.state_dict()
    assert all(torch.equal(found[key], value.float()) for key, value in dense.items())
    assert pipeline.config.is_distilled


def test_a_large_text_encoder_is_never_held_and_only_its_used_layers_are_read(bonsai, monkeypatch):
    folder, source = bonsai
    monkeypatch.setattr(streamed, "MOST_HELD", 0)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder / "packed").to(torch.float32)
    matrices = [weight for weight in pipeline.text_encoder.parameters() if weight.ndim == 2]
    assert max(weight.untyped_storage().nbytes() for weight in matrices) == 4
    read = []
    stored = Weights._stored
    monkeypatch.setattr(Weights, "_stored", lambda w, k: read.append(k) or stored(w, k))

    def difference(**options):
        both = (p.encode_prompt("a", max_sequence_length=9, **options) for p in (pipeline, source))
        return torch.dist(*(embeddings for embeddings, _ in both))

    assert difference() < 1e-5
    assert {int(key.split(".")[2]) for key in read if "layers" in key} == set(range(27))
    assert read.count("model.embed_tokens.weight") == 1  # and not for the head
    assert difference(text_encoder_out_layers=(1, 29, -1)) < 1e-5
    pipeline.save_pretrained("again")
    for name in ("text_encoder/model.safetensors", "transformer/unet.safetensors"):
        assert load_file(f"again/{name}").keys() == load_file(folder / "packed" / name).keys()
    assert (
        json.loads(Path("again/model_index.json").read_text())["text_encoder"][0] != "transformers"
    )


def test_a_large_t5_in_fp16_keeps_the_layers_that_overflow_in_float32(monkeypatch):
    monkeypatch.setattr(streamed, "MOST_HELD", 0)
    kind = transformers.T5EncoderModel
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    source = kind(config).eval()
    source.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e6
    source.save_pretrained("t5")
    weights = Weights.find(Path("t5"))
    encoder = streamed.load_encoder(kind, weights, torch.float16, diffusers.PixArtAlphaPipeline)
    ids = torch.arange(8)[None]
    assert (encoder(ids)[0] - source(ids)[0]).abs().max() < 0.02


@pytest.mark.parametrize(
    ("build", "part"), [(stand_ins.flux, "transformer"), (stand_ins.sdxl, "unet")]
)
def test_the_pipeline_s_own_lora_methods_give_what_peft_gives(build, part, monkeypatch):
    source = made_low_bit(build())
    source.save_pretrained("source")
    monkeypatch.setattr(streamed, "MOST_HELD", 0)
    aquarius.import_pipeline("source", "packed")
    lora = {}
    for owner, ending in ((part, "to_q"), ("text_encoder", "q_proj")):
        for name, layer in getattr(source, owner).named_modules():
            if name.endswith(ending):
                lora[f"{owner}.{name}.lora_A.weight"] = torch.randn(2, layer.in_features)
                lora[f"{owner}.{name}.lora_B.weight"] = torch.randn(layer.out_features, 2) / 4
    pipeline = open_stock("packed", "unpack")
    plain = pixels(pipeline)
    for each in (source, pipeline):
        each.load_lora_weights(dict(lora), adapter_name="style")
        each.set_adapters("style", 0.5)
    expected = pixels(source)
    assert np.abs(pixels(pipeline) - expected).max() < 1e-4 < np.abs(plain - expected).max() / 20
    pipeline.unload_lora_weights()
    assert np.array_equal(pixels(pipeline), plain)


def test_what_cannot_be_imported_is_refused_with_the_cause_and_leaves_nothing(bonsai):
    def refusal(source):
        with pytest.raises(DiscretaError) as error:
            aquarius.import_pipeline(source, "packed")
        assert not Path("packed").exists()
        return str(error.value)

    source = ddpm()
    for layer in (source.unet.conv_out, *source.unet.mid_block.resnets[0].children()):
        for weight in layer.parameters():
            weight.data.zero_()
    source.save_pretrained("my float")
    assert "convert 'my float' --out" in refusal("my float")
    assert "the folder above" in refusal("my float/unet")
    assert "packed already" in refusal(bonsai[0] / "packed")
    made_low_bit(source).save_pretrained("cut")
    weights = load_file(f"cut/unet/{WEIGHTS}")
    save_file(
        weights | {"conv_in.bias": weights["conv_in.bias"] * torch.nan}, f"cut/unet/{WEIGHTS}"
    )
    assert "not finite: conv_in.bias" in refusal("cut")
    save_file({"conv_in.bias": torch.ones(3)}, f"cut/unet/{WEIGHTS}")
    assert "missing or misshapen" in refusal("cut")
    Path("cut/model_index.json").write_text('{"_class_name": ["code", "Pipeline"]}')
    assert "runs no code" in refusal("cut")
