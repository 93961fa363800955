"""The latent path on real data, with a small VAE trained here and a frozen language model."""

import argparse
from pathlib import Path

import torch
from diffusers import AutoencoderKL
from harness import FASHION_MNIST, hardware, seconds

from discreta import aquarius
from discreta.aquarius.encoders.codec import to_tensor
from discreta.data.idx import read_idx_splits
from discreta.devices import resolve_device
from discreta.files import read_json


def train_vae(folder: Path, data_path: str, steps: int, device: torch.device) -> None:
    """Train an autoencoder from 28 x 28 pixels to 7 x 7 x 4 latents, on the training split."""
    data = read_idx_splits(Path(data_path))["train"]
    torch.manual_seed(0)
    vae = AutoencoderKL(
        block_out_channels=(8, 16, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        mid_block_add_attention=False,
    ).to(device)
    optimizer = torch.optim.AdamW(vae.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)

    def batch(size: int) -> torch.Tensor:
        rows = torch.randint(len(data), (size,)).tolist()
        return to_tensor([data.load(row) for row in rows], (28, 28)).to(device)

    for _ in range(steps):
        posterior = vae.encode(images := batch(32)).latent_dist
        error = (vae.decode(posterior.sample()).sample - images).square().mean()
        optimizer.zero_grad()
        (error + 1e-5 * posterior.kl().mean()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        vae.register_to_config(
            scaling_factor=1 / float(vae.encode(batch(512)).latent_dist.mean.std())
        )
    vae.save_pretrained(folder)
    print(f"the VAE's last mean squared error is {float(error.detach()):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--out", type=Path, default=Path("runs/aquarius-latent"))
    parser.add_argument("--vae-steps", type=int, default=600)
    options = parser.parse_intermixed_args()
    settings = [
        f"output_dir={options.out / 'run'}",
        f"latents.vae={options.out / 'vae'}",
        "text.encoder=HuggingFaceTB/SmolLM2-135M-Instruct",
        "train.steps=800",
        "evaluation.count=500",
    ]
    config = aquarius.Config.load("fashion_mnist", [*settings, *options.overrides])
    device = resolve_device(config.device)
    print(hardware(device))
    if not (options.out / "vae").exists():
        train_vae(options.out / "vae", config.data.path or FASHION_MNIST, options.vae_steps, device)
    print(f"caching, training and evaluating took {seconds(lambda: aquarius.train(config)):.0f} s")
    print(read_json(options.out / "run" / "report" / "metrics.json"))


if __name__ == "__main__":
    main()
