"""Draws a picture from the ONNX files beside it: python draw.py "a red bus" bus.png

An unconditional model's prompt is "". It needs numpy, onnxruntime, pillow and tokenizers, and
neither torch nor Discreta.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from tokenizers import Encoding, Tokenizer


class Model:
    def __init__(self, folder: Path) -> None:
        self.sampling = json.loads((folder / "sampling.json").read_text())
        self.unet = onnxruntime.InferenceSession(folder / "unet.onnx")
        self.decoder = onnxruntime.InferenceSession(folder / "decoder.onnx")
        self.takes_text = any(value.name == "context" for value in self.unet.get_inputs())
        if self.takes_text:
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            self.text_encoder = onnxruntime.InferenceSession(folder / "text_encoder.onnx")

    def tokenize(self, text: str) -> Encoding:
        tokens = self.tokenizer.encode(" ".join(text.split()))
        most = self.text_encoder.get_inputs()[0].shape[1]
        if len(tokens) > most:
            raise ValueError(
                f"the prompt {text[:40]!r} has {len(tokens)} tokens, and this export takes {most}; "
                "shorten it"
            )
        return tokens

    def encode(self, texts: list[str]) -> dict[str, np.ndarray]:
        """Return the denoiser's inputs that come from the texts."""
        if not self.takes_text:
            if any(texts):
                raise ValueError('this model is unconditional; give "" as its prompt')
            return {}
        rows = [self.tokenize(text) for text in texts]
        ids = np.array([row.ids for row in rows])
        present = np.array([row.attention_mask for row in rows])
        context, mask = self.text_encoder.run(None, {"input_ids": ids, "attention_mask": present})
        return {"context": context, "mask": mask}

    def draw(self, prompt: str, noise: Callable[..., np.ndarray], negative: str = "") -> np.ndarray:
        """Return a picture [H, W, 3] from 0 to 1. `noise(shape)` gives standard normal values."""
        text = self.encode([prompt, negative])
        if negative and all(step["guidance"] == 1 for step in self.sampling["steps"]):
            raise ValueError("a negative prompt needs an export with a guidance scale above 1")
        x = noise((1, *self.sampling["latents"]))
        estimates = list[np.ndarray]()
        for step in self.sampling["steps"]:
            passes = 1 if step["guidance"] == 1 else 2
            inputs = {
                "latents": x.repeat(passes, 0).astype(np.float32),
                "timestep": np.full(passes, step["timestep"], np.float32),
                **{name: rows[:passes] for name, rows in text.items()},
            }
            (outputs,) = self.unet.run(None, inputs)
            output = outputs[-1:] + step["guidance"] * (outputs[:1] - outputs[-1:])
            clean = step["estimate"][0] * x + step["estimate"][1] * output
            estimates.insert(0, clean.clip(-1, 1) if self.sampling["clip"] else clean)
            x = step["latents"] * x + step["noise"] * noise(x.shape)
            x += sum(share * e for share, e in zip(step["estimates"], estimates, strict=False))
        (images,) = self.decoder.run(None, {"latents": x.astype(np.float32)})
        return images[0].transpose(1, 2, 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("out", help="the picture's file")
    parser.add_argument("--negative-prompt", default="")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    normal = np.random.default_rng(options.seed).standard_normal
    try:
        picture = Model(Path(__file__).parent).draw(options.prompt, normal, options.negative_prompt)
    except ValueError as error:
        parser.error(str(error))
    Image.fromarray((picture * 255).round().astype(np.uint8)).save(options.out)
