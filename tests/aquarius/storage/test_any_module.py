import copy
import pickle
from pathlib import Path

import diffusers
import pytest
import timm
import torch
import torch.nn.functional as F
from support import TINY_DDPM, TINY_UNET, relative_error, seeded
from torch import nn

from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit.backends import BACKENDS
from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.layers import low_bit_layers
from discreta.aquarius.lowbit.packed_file import PACKED
from discreta.aquarius.networks.fused_unet import FusedAttention
from discreta.aquarius.storage.model_file import ModelFile

FILE = Path("model.safetensors")
pytestmark = pytest.mark.filterwarnings("ignore:these layers cannot", "ignore:the int4 kernel")


class Awkward(nn.Module):
    """It has a layer of each kind that must be left, and uses the others as torch allows."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, (3, 5), padding="same")
        self.norm = nn.BatchNorm2d(32)
        self.depthwise = nn.Conv2d(32, 32, 3, groups=32)
        self.mirrored = nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect")
        self.up = nn.ConvTranspose2d(32, 32, 2)
        self.mix = nn.Conv2d(32, 32, 1)
        self.attention = nn.MultiheadAttention(32, 2)
        self.words, self.tied = nn.Embedding(32, 32), nn.Linear(32, 32)
        self.tied.weight = self.words.weight
        self.read, self.head = nn.Linear(32, 32), nn.Linear(32, 7)
        self.register_buffer("offset", torch.rand(7) * 1e6)
        self.register_buffer("table", torch.arange(32.0) / 32, persistent=False)

    def forward(self, x):
        x = self.mix(self.up(self.mirrored(self.depthwise(self.norm(self.stem(x))))))
        x = x.view(len(x), -1, 32).mean(1) + self.table
        x = self._last(self.tied(self.attention(x, x, x)[0]))
        return self.head(x.to(self.head.weight.dtype)) * self.offset

    def _last(self, x):
        return F.linear(x, self.read.weight)


def dit():
    sizes = {"sample_size": 8, "in_channels": 3, "num_layers": 1, "num_embeds_ada_norm": 10}
    return diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=16, **sizes)


MODELS = {
    "DiT": (dit, (torch.tensor([5, 900]), torch.tensor([1, 2]))),
    "UNet2DModel": (lambda: diffusers.UNet2DModel(**TINY_DDPM), (500,)),
    "timm": (lambda: timm.create_model("test_efficientnet", num_classes=40), ()),
    "awkward": (Awkward, ()),
}


def output(model, arguments=()):
    with torch.no_grad():
        found = model(torch.randn(2, 3, 8, 8, generator=seeded()), *arguments)
    return getattr(found, "sample", found)


@pytest.mark.parametrize("name", list(MODELS))
def test_any_model_gives_the_trained_output_on_every_backend_and_saves_again_exactly(name):
    build, arguments = MODELS[name]
    model = aquarius.make_lowbit(build())
    output(model, arguments)  # which moves the batch norms' statistics
    expected = output(model.eval(), arguments)
    aquarius.save_packed(model, FILE)
    for backend in BACKENDS:
        if BACKENDS[backend].module.obstacle(torch.device("cpu"), torch.float32):
            continue
        into = None if isinstance(model, diffusers.ModelMixin) else build()
        loaded = aquarius.load_packed(FILE, backend, dtype=torch.float32, into=into)
        assert isinstance(loaded, type(model)) if into is None else loaded is into
        packed = {n for n, layer in loaded.named_modules() if isinstance(layer, PackedLayer)}
        assert packed == low_bit_layers(model).keys()
        tolerance = 0.06 if backend in ("int8", "native", "w2a8") else 5e-3
        assert relative_error(output(loaded, arguments), expected) < tolerance, backend
        if (name, backend) == ("UNet2DModel", "native"):
            assert isinstance(loaded.mid_block.attentions[0], FusedAttention)
    before = output(loaded, arguments)
    halved = output(loaded.to(torch.bfloat16), arguments)
    assert halved.dtype == (torch.float32 if into is None else torch.bfloat16)
    assert not torch.equal(halved.float(), before)
    assert torch.equal(output(pickle.loads(pickle.dumps(loaded)).float(), arguments), before)
    aquarius.save_packed(loaded, "again")
    first, second = (ModelFile.read(Path(path)).tensors for path in (FILE, "again"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_layers_that_cannot_be_low_bit_are_left_and_listed_and_the_rest_train():
    model = Awkward()
    before = dict(model.named_parameters())
    with pytest.warns(UserWarning, match="are left") as caught:
        assert aquarius.make_lowbit(model, "binary", 32, skip=["mix"]) is model
    assert list(low_bit_layers(model)) == [
        "stem",
        "attention.out_proj",
        "attention.in_proj",
        "head",
    ]
    for name in ("depthwise (grouped)", "mirrored", "up (", "tied", "read"):
        assert name in str(caught[0].message)
    assert all(value is before[key] for key, value in model.named_parameters())
    assert len(model.head.low_bit_weight()[0].unique()) == 2
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    assert model.stem.weight.grad.any()


def test_a_file_says_which_layers_are_low_bit():
    skip = ["conv_in", "conv_out", "time_emb*", "mid_block.resnets.0"]
    unet = aquarius.make_lowbit(aquarius.build_unet("float", **TINY_UNET), skip=skip)
    aquarius.save_packed(unet, FILE)
    assert "mid_block.resnets.0.conv1.weight" in ModelFile.read(FILE).tensors
    assert "mid_block.resnets.1.conv1.codes" in ModelFile.read(FILE).tensors
    arguments = torch.randn(1, 4, 8, 8), 5, torch.randn(1, 3, 32)
    assert relative_error(aquarius.load_packed(FILE)(*arguments)[0], unet(*arguments)[0]) < 0.05


def test_a_model_that_was_not_made_low_bit_or_was_rebuilt_is_not_saved_in_silence():
    with pytest.warns(UserWarning, match="call make_lowbit first"):
        aquarius.save_packed(dit(), FILE)
    changed = aquarius.make_lowbit(dit())
    changed.norm_out = nn.Identity()
    with pytest.warns(UserWarning, match="changed after it was built"):
        aquarius.save_packed(changed, FILE)
    with pytest.raises(DiscretaError, match="into=module"):
        aquarius.load_packed(FILE)


def test_a_module_that_does_not_fit_the_file_is_refused_and_unchanged():
    aquarius.save_packed(aquarius.make_lowbit(nn.Sequential(nn.Linear(8, 4, False))), FILE)
    for other in (
        nn.Sequential(nn.Linear(4, 8, False)),
        nn.Sequential(nn.Linear(8, 4)),
        nn.Sequential(nn.ReLU()),
    ):
        before = copy.deepcopy(other.state_dict())
        with pytest.raises(DiscretaError, match=r"model\.safetensors does not fit"):
            aquarius.load_packed(FILE, into=other)
        torch.testing.assert_close(other.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "int4"}, "ternary or binary"),
        ({"group_size": 0}, "from 1 to"),
        ({"skip": ["haed"]}, "no part of this module: haed"),
        ({"skip": "*"}, "no layer"),
    ],
)
def test_a_bad_argument_changes_nothing(options, message):
    model = Awkward()
    with pytest.raises(DiscretaError, match=message):
        aquarius.make_lowbit(model, **options)
    assert not low_bit_layers(model)


@pytest.mark.parametrize(
    ("declared", "config", "message"),
    [
        ({"class": "os.system"}, {}, "no model class of diffusers"),
        ({"class": "DiffusionPipeline"}, {}, "no model class of diffusers"),
        ({"layers": {"nothing": [1]}}, {}, "layers are missing"),
        ({}, {"num_layers": 10**9}, "beyond the limit"),
        ({}, {"num_layers": 10**6}, "beyond the limit"),
        ({}, {"sample_size": 2**16}, "beyond the limit"),
    ],
)
def test_a_file_names_no_other_code_and_no_vast_model(declared, config, message, monkeypatch):
    monkeypatch.setattr("discreta.aquarius.lowbit.blueprint.MAX_TENSORS", 100)
    aquarius.save_packed(aquarius.make_lowbit(dit()), FILE)
    tensors, header = PACKED.read(FILE)
    PACKED.write(Path("bad"), tensors, header | declared | {"unet": header["unet"] | config})
    with pytest.raises(DiscretaError, match=f"bad: not a sound model: .*{message}"):
        aquarius.load_packed("bad")
