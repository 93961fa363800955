"""A whole 512 px image of 20 steps from the 558M model: its time, and its peak of memory."""

import argparse
import tempfile
from pathlib import Path

import torch
from aquarius_inference import random_model_file
from full_size import write_qwen, write_vae
from harness import added_peak_mb, hardware, interleaved, print_table

from discreta.aquarius import AquariusPipeline
from discreta.aquarius.config import Settings
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.storage.components import Components
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.original import SETTINGS
from discreta.devices import resolve_device

PROMPT = "a red bus on a bridge"


def measure(folder: Path, backend: str, tiles: bool, device: torch.device) -> list[str]:
    pipeline = AquariusPipeline.from_pretrained(folder, backend, device=device)
    if tiles:
        pipeline.enable_vae_tiling()
    rounds = 5 if device.type == "cuda" else 1
    text = interleaved({"text": lambda: pipeline.encode_prompt(PROMPT)}, rounds)["text"]
    prompt = pipeline.encode_prompt(PROMPT)
    pipeline.release_text_encoder()
    held = torch.cuda.memory_allocated() / 1e6 if device.type == "cuda" else 0
    # The first image includes the capture of the graph, whose memory stays reserved.
    peak = held + added_peak_mb(lambda: pipeline(prompt), device)
    image = interleaved({"image": lambda: pipeline(prompt)}, rounds, warm_up=0)["image"]
    row = [backend, "tiles" if tiles else "whole", f"{text:.3f}", f"{image:.3f}", f"{peak:.0f}"]
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        pipeline(prompt)
        row.append(f"{torch.cuda.max_memory_reserved() / 1e6:.0f}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = resolve_device(parser.parse_args().device)
    print(hardware(device))
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        sources = {
            "text_encoder": Source.find("text encoder", str(write_qwen(root / "qwen"))),
            "vae": Source.find("VAE", str(write_vae(root / "vae"))),
        }
        parts = Components(Settings.model_validate(SETTINGS), sources)
        parts.write_folder(ModelFile.read(random_model_file()), root / "model")
        cases = [("unpack", True), ("unpack", False), ("dense", False)]
        header = ["backend", "VAE", "text, s", "image, s", "peak, MB", "reserved, MB"]
        print_table(header, (measure(root / "model", *case, device) for case in cases))


if __name__ == "__main__":
    main()
