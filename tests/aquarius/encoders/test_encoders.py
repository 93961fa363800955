from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file

from discreta import DiscretaError
from discreta.aquarius.config import TextSection
from discreta.aquarius.encoders.seeded import write_seeded_encoder
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.encoders.text import TextEncoder

SIZES = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
QWEN = {**SIZES, "head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
T = transformers
MODELS = {  # a whole model as it is published, and the part of it that encodes text
    "bert": (lambda: T.BertForMaskedLM(T.BertConfig(**SIZES)), "bert"),
    "llama": (lambda: T.LlamaForCausalLM(T.LlamaConfig(**SIZES)), "model"),
    "t5": (
        lambda: T.T5ForConditionalGeneration(
            T.T5Config(vocab_size=8, d_model=32, d_ff=32, num_layers=1)
        ),
        "encoder",
    ),
    "clip": (
        lambda: T.CLIPModel(T.CLIPConfig(text_config=SIZES, vision_config=VISION)),
        "text_model",
    ),
    "qwen3.5 text": (lambda: T.Qwen3_5ForCausalLM(T.Qwen3_5TextConfig(**QWEN)), "model"),
    "qwen3.5 with vision": (
        lambda: T.Qwen3_5ForConditionalGeneration(
            T.Qwen3_5Config(
                text_config=QWEN,
                vision_config={
                    "depth": 1,
                    "hidden_size": 32,
                    "num_heads": 2,
                    "out_hidden_size": 32,
                },
            )
        ),
        "model.language_model",
    ),
}


@pytest.fixture(autouse=True)
def _folder():
    write_seeded_encoder(Path("encoder"), ["a red seven"], seed=0)


def encoder(**settings):
    source = Source.find("text encoder", "encoder")
    return TextEncoder(source, TextSection(max_tokens=4, **settings), torch.device("cpu"))


@pytest.mark.parametrize("kind", list(MODELS))
def test_any_kind_of_model_gives_its_own_last_hidden_state(kind):
    make, part = MODELS[kind]
    model = make().eval()
    model.save_pretrained("encoder")
    ours = encoder(normalize=False)
    hidden, mask = ours(["a"])
    tokens = ours.tokenizer(["a"], padding="max_length", max_length=4, return_tensors="pt")
    expected = model.get_submodule(part)(tokens["input_ids"], attention_mask=mask.long())
    assert (ours.width, mask.tolist()) == (32, [[True, False, False, False]])
    torch.testing.assert_close(hidden, expected.last_hidden_state, rtol=1e-4, atol=1e-4)


def test_embeddings_are_normalised_and_the_empty_caption_has_a_token():
    hidden, mask = encoder()(["", "red"])
    assert mask[:, 0].all()
    torch.testing.assert_close(hidden.std(2, correction=0), torch.ones(2, 4), rtol=1e-3, atol=0)


def test_long_captions_give_one_warning():
    with pytest.warns(UserWarning, match="2 of 3 texts are cut to 4 tokens") as caught:
        encoder().warn_of_losses(["a a a a", "a a a a a", "red " * 99])
    assert len(caught) == 1


def test_words_that_the_encoder_lacks_are_named_even_where_a_text_is_cut():
    with pytest.warns(UserWarning, match="does not know|cut to") as caught:
        encoder().warn_of_losses(["a red seven", "a red zebra", "an ox " + "red " * 9])
    assert "does not know 'zebra', 'an', 'ox';" in str(caught[-1].message)


@pytest.mark.parametrize(("kind", "limit"), [("Bert", 40), ("Roberta", 38)])
def test_a_text_is_read_whole_up_to_the_encoder_s_own_limit(kind, limit):
    config = getattr(T, f"{kind}Config")(**SIZES, max_position_embeddings=40)
    T.AutoModel.from_config(config).save_pretrained("encoder")
    T.AutoTokenizer.from_pretrained("encoder", model_max_length=limit).save_pretrained("encoder")
    source, cpu = Source.find("text encoder", "encoder"), torch.device("cpu")
    whole = TextEncoder(source, TextSection(), cpu)
    assert whole(["red " * limit, "a"])[1].sum(1).tolist() == [limit, 1]
    with pytest.raises(DiscretaError, match=f"more than the {limit} tokens"):
        whole(["red " * (limit + 1)])
    with pytest.raises(DiscretaError, match=f"set text.max_tokens={limit} to cut"):
        whole.check_captions(["a", "red " * 6_000_000])
    with pytest.raises(DiscretaError, match=f"text.max_tokens is 600.* at most {limit} tokens"):
        TextEncoder(source, TextSection(max_tokens=600), cpu)


def test_missing_weights_are_refused():
    weights = load_file("encoder/model.safetensors")
    weights = {key: value.clone() for key, value in weights.items() if "layer.1.output" not in key}
    save_file(weights, "encoder/model.safetensors", {"format": "pt"})
    with pytest.raises(DiscretaError, match=r"lacks 4 weights: encoder\.layer\.1"):
        encoder()(["a"])


def test_an_unreachable_hub_says_what_to_do_before_any_work(monkeypatch, cli, captioned):
    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    status, _, error = cli("aquarius", "train", f"data.path={captioned}")
    assert status == 2
    assert "all-MiniLM-L6-v2" in error
    assert "give its folder" in error
    assert not Path("runs").exists()


def test_a_gated_model_gives_the_hub_s_own_explanation(monkeypatch):
    def refuse(*_, **__):
        text = "401 Client Error.\n\nCannot access gated repo.\nAccess to it is restricted."
        raise GatedRepoError(text, response=MagicMock(headers={}))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(DiscretaError, match=r"Access to it is restricted.*hf auth login"):
        Source.find("VAE", "some/model")


def test_the_hub_s_error_is_quoted_whole(monkeypatch):
    reason = "the connection was refused, " * 9 + "and that is the cause"

    def refuse(*_, **__):
        raise OSError(reason)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(DiscretaError, match=reason):
        Source.find("VAE", "some/model")
