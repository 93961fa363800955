import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor
from support import TINY_UNET, relative_error

from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit.backends import choose
from discreta.aquarius.lowbit.backends.native import compiler, library
from discreta.aquarius.networks import fused_unet as blocks

CPU = torch.device("cpu")


def both(mode="ternary", **keywords):
    aquarius.save_packed(aquarius.build_unet(mode, **{**TINY_UNET, **keywords}), "unet")
    return [aquarius.load_packed("unet", name, dtype=torch.float32) for name in ("native", "dense")]


def inputs():
    mask = torch.arange(5) < torch.tensor([[2], [5]])
    return (torch.randn(2, 4, 7, 10), torch.tensor([900, 20]), torch.randn(2, 5, 32)), mask


@pytest.mark.parametrize(
    ("keywords", "fused"),
    [
        ({}, 2),
        ({"mode": "binary", "use_linear_projection": True, "transformer_layers_per_block": 2}, 2),
        ({"act_fn": "relu"}, 1),
        ({"resnet_time_scale_shift": "scale_shift", "only_cross_attention": True}, 1),
    ],
    ids=str,
)
def test_a_unet_is_within_4_percent_of_dense_whichever_blocks_fuse(kernel, keywords, fused):
    (native, dense), (arguments, mask) = both(**keywords), inputs()
    assert (
        len({type(m) for m in native.modules()} & {blocks.FusedResnet, blocks.FusedTransformer})
        == fused
    )
    found, expected = (
        unet(*arguments, encoder_attention_mask=mask).sample for unet in (native, dense)
    )
    assert relative_error(found, expected) < 0.04


def test_freeu_acts_as_it_does_on_dense(kernel):
    models, (arguments, _) = both(), inputs()
    assert type(models[0].up_blocks[0]) is blocks.FusedUpBlock
    before = models[1](*arguments).sample
    for unet in models:
        unet.up_blocks[0].__dict__.update(s1=0.2, s2=0.2, b1=3.0, b2=3.0)
    found, expected = (unet(*arguments).sample for unet in models)
    assert relative_error(found, expected) < 0.04 < relative_error(before, expected)


def test_the_mask_hides_text_and_a_user_s_own_attention_processor_is_called(kernel):
    (native, _), ((x, t, context), mask) = both(), inputs()
    other = torch.where(mask[..., None], context, context.roll(1, 0))
    first, second = (
        native(x, t, text, encoder_attention_mask=mask).sample for text in (context, other)
    )
    assert relative_error(first, second) < 0.02 < relative_error(first, native(x, t, other).sample)
    calls = []
    native.set_attn_processor(lambda *a, **k: calls.append(1) or AttnProcessor()(*a, **k))
    native(x, t, context)
    assert len(calls) == len(native.attn_processors)


def test_an_output_has_the_same_bits_alone_and_in_a_batch(kernel):
    native, ((x, t, context), mask) = both()[0], inputs()
    together = native(x, t, context, encoder_attention_mask=mask).sample
    alone = native(x[1:], t[1:], context[1:], encoder_attention_mask=mask[1:]).sample
    assert torch.equal(together[1:], alone)


def test_threads_and_copies_of_a_model_give_the_same_bits(kernel):
    native, cases = both()[0], [inputs()[0] for _ in range(4)]
    alone = [copy.deepcopy(native)(*case).sample for case in cases]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda case: native(*case).sample, cases))
    torch.testing.assert_close(together, alone, rtol=0, atol=0)


def test_auto_takes_a_vector_path_and_leaves_the_portable_one(kernel):
    choice = choose("auto", "ternary", CPU, torch.float32)
    assert (choice.name == "native") == (kernel.path != "portable") == (choice.remark is None)
    assert choice.name in ("native", "dense")


def test_a_path_that_the_machine_lacks_is_refused_by_name(kernel, monkeypatch):
    monkeypatch.setenv(library.PATH_VARIABLE, "mmx")
    with pytest.raises(DiscretaError, match=r"is 'mmx', and this machine has .*portable"):
        choose("native", "ternary", CPU, None)


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no compiler")
def test_a_machine_with_a_compiler_has_the_kernel():
    assert library.obstacle() is None


def test_without_a_compiler_the_build_and_auto_both_say_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv(library.FOLDER_VARIABLE, str(tmp_path))
    assert "no C++ compiler" in compiler.build(tmp_path)["portable"]
    choice = choose("auto", "ternary", CPU, None)
    assert choice.name == "dense"
    assert "install a C++ compiler" in choice.remark


def test_auto_passes_over_a_library_that_will_not_load(tmp_path, monkeypatch):
    (tmp_path / compiler.library_name("portable")).write_text("built for another machine")
    monkeypatch.setenv(library.FOLDER_VARIABLE, str(tmp_path))
    choice = choose("auto", "ternary", CPU, None)
    assert choice.name != "native"
    assert "not native: its kernel fails here" in choice.remark
