import copy
import itertools
import pickle
from pathlib import Path

import pytest
import torch
from support import relative_error, seeded
from torch import nn

from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit.backend_table import BACKENDS
from discreta.aquarius.lowbit.layers import low_bit_layers
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.packed_classes import PackedModel

CPU = torch.device("cpu")
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])


def with_quantized_weights(stock):
    for name, parameter in stock.named_parameters():
        if name.endswith("weight") and parameter.ndim == 2:
            parameter.data = aquarius.fake_quantize(parameter.data)
    return stock


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 8, "vdim": 12},
        {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
    ],
)
def test_attention_gives_torch_s_outputs_and_gradients_for_the_quantized_weights(options):
    stock = nn.MultiheadAttention(24, 2, **options)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours = aquarius.make_lowbit(copy.deepcopy(stock))
    with_quantized_weights(stock)
    draw = seeded()
    sizes = (4, 24), (5, stock.kdim), (5, stock.vdim)
    pairs = [None, torch.eye(4, 5).bool(), torch.randn(4, 4, 5, generator=draw)]
    for is_batched, mask, is_padded, weights in itertools.product([1, 0], pairs, [1, 0], range(3)):
        inputs = [torch.randn(2, *size, generator=draw) for size in sizes]
        padding = PADDING if is_padded else None
        if mask is not None and mask.ndim == 3:
            mask = mask if is_batched else mask[:2]
            padding = PADDING * -9.0 if is_padded else None
        if not is_batched:
            inputs = [x[1] for x in inputs]
            padding = padding[1] if is_padded else None
        elif not stock.batch_first:
            inputs = [x.transpose(0, 1) for x in inputs]
        results = [m(*inputs, padding, weights > 0, mask, weights > 1) for m in (ours, stock)]
        torch.testing.assert_close(*results)
        sum(result[0].square().mean() for result in results).backward()
    gradients = [{name: p.grad for name, p in m.named_parameters()} for m in (ours, stock)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.core = nn.Transformer(32, 2, 1, 1, 64, dropout=0.0, batch_first=True)
        self.pool = nn.MultiheadAttention(32, 2, kdim=64, vdim=64, batch_first=True)

    def forward(self, x):
        causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
        masks = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
        x = self.core(x, x.flip(1), tgt_mask=causal, **masks)
        return self.pool(x, *[x.repeat(1, 1, 2)] * 2)[0]


X = torch.randn(2, 5, 32, generator=seeded())


@pytest.mark.filterwarnings("error")
@torch.no_grad()
def test_torch_s_transformer_is_low_bit_in_evaluation_too_and_packs_for_every_backend():
    stock = Translator()
    model = copy.deepcopy(stock)
    before = dict(model.named_parameters())
    aquarius.make_lowbit(model)
    assert all(value is before.pop(key) for key, value in model.named_parameters())
    assert not before
    expected = with_quantized_weights(stock)(X)
    torch.testing.assert_close(model(X), expected)
    torch.testing.assert_close(model.eval()(X), expected)
    twin = copy.deepcopy(model)
    twin.pool.q_proj_weight.zero_()
    assert not twin.pool.q_proj.low_bit_weight().any()

    aquarius.save_packed(model, "model")
    file = ModelFile.read(Path("model"))
    assert all(tensor.ndim == 1 for tensor in file.tensors.values())
    for name, backend in BACKENDS.items():
        if not backend.module.obstacle(CPU, torch.float32):
            loaded = aquarius.load_packed("model", name, dtype=torch.float32, into=Translator())
            assert relative_error(loaded(X), expected) < (
                0.05 if name in ("int8", "native", "w2a8") else 2e-3
            )
            assert all(parameter.ndim == 1 for parameter in loaded.parameters())
    aquarius.save_packed(pickle.loads(pickle.dumps(loaded)).bfloat16(), "again")
    torch.testing.assert_close(ModelFile.read(Path("again")).tensors, file.tensors, rtol=0, atol=0)
    packed = PackedModel.build(file, "dense", CPU, None, model)
    assert relative_error(packed(X), expected) < 2e-3
    torch.testing.assert_close(model(X), expected)
    twin.load_state_dict(file.latent_weights(twin))
    assert relative_error(twin(X), expected) < 2e-3


@pytest.mark.parametrize("part", ["", "self_attn"])
@torch.no_grad()
def test_the_fast_path_never_reads_latent_weights_when_only_a_part_is_low_bit(part):
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    aquarius.make_lowbit(layer.get_submodule(part), skip=[] if part else ["self_attn"])
    torch.testing.assert_close(layer.train()(X), layer.eval()(X))


@torch.no_grad()
def test_a_file_with_attention_in_full_precision_fits_a_module_where_it_is_low_bit():
    model = aquarius.make_lowbit(Translator(), skip=["encoder", "*_attn", "pool"])
    assert type(model.pool) is nn.MultiheadAttention
    aquarius.save_packed(model, "model")
    loaded = aquarius.load_packed("model", "dense", into=aquarius.make_lowbit(Translator()))
    assert relative_error(loaded(X), model(X)) < 2e-3
    aquarius.save_packed(loaded, "again")


def test_attention_that_its_parent_reads_or_that_is_refused_stays_torch_s():
    class Reader(Translator):
        def forward(self, x):
            return x @ self.pool.q_proj_weight

    with pytest.warns(UserWarning, match=r"pool\.out_proj"):
        assert all(
            name.startswith("core") for name in low_bit_layers(aquarius.make_lowbit(Reader()))
        )
    model = Translator()
    shown = repr(model)
    with pytest.raises(DiscretaError, match="skip names no part"):
        aquarius.make_lowbit(model, skip=["nothing"])
    assert repr(model) == shown
    assert model.core.encoder.use_nested_tensor
