"""Judges of generated images: a classifier fitted on real ones, a backbone, and CLIP."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

from discreta.aquarius.encoders.codec import to_tensor
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.evaluation.copying import as_trained
from discreta.aquarius.evaluation.metrics import clip_ratio, frechet_distance, kernel_distance
from discreta.console import progress
from discreta.data.labelled import Labelled
from discreta.errors import DiscretaError, first_line
from discreta.report import public_name

_MOST_IMAGES = 20_000
_MOST_SIDE = 32
_BATCH = 64
_EPOCHS = 4


class LabelJudge:
    """A small convolutional classifier, fitted with a fixed seed on real images alone."""

    def __init__(self, real: Labelled, side: int, device: torch.device, crop: bool = False) -> None:
        self.size = (min(side, _MOST_SIDE),) * 2
        self.device = device
        self.crop = crop
        real = real.some(_MOST_IMAGES)
        images = torch.cat([self._pixels([real.load(i)]) for i in range(len(real))])
        images = images.to(device)
        labels = torch.from_numpy(real.labels).to(device, torch.long)
        steps = max(200, _EPOCHS * len(real) // _BATCH)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            self.features = nn.Sequential(
                *_stage(3, 16, 1),
                *_stage(16, 32, 2),
                *_stage(32, 64, 2),
                nn.Flatten(),
                nn.Linear(64 * (-(-self.size[0] // 4)) ** 2, 64),
                nn.ReLU(),
            )
            self.network = nn.Sequential(self.features, nn.Linear(64, len(real.classes))).to(device)
            optimizer = torch.optim.AdamW(self.network.parameters(), fused=True)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
            for rows in progress(torch.randint(len(real), (steps, _BATCH)), "fitting the judge"):
                optimizer.zero_grad()
                F.cross_entropy(self.network(images[rows]), labels[rows]).backward()
                optimizer.step()
                schedule.step()
        self.network.eval()

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image]) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's class, and its features."""
        batches = self._pixels(images).split(256)
        features = torch.cat([self.features(batch.to(self.device)) for batch in batches])
        classes = self.network[1](features).argmax(1)
        return classes.cpu().numpy(), features.cpu().numpy().astype(float)  # MPS has no float64

    def _pixels(self, images: Sequence[Image.Image]) -> Tensor:
        return to_tensor([as_trained(image, self.size, self.crop) for image in images], self.size)


def _stage(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]


class FeatureJudge:
    """The pooled features of a pretrained image model, such as DINOv2."""

    def __init__(self, name: str, device: torch.device) -> None:
        source = Source.find("feature model", name)
        self.name = public_name(name) if source.folder else name
        blank = Image.new("RGB", (32, 32))
        self.processor = source.load(transformers.AutoImageProcessor)
        config = source.load(transformers.AutoConfig)
        # timm saves this argument, and transformers would pass it a second time.
        (getattr(config, "model_args", None) or {}).pop("num_classes", None)
        self.model = source.load_weights(transformers.AutoModel, config=config, dtype=torch.float32)
        self.model.to(device)
        try:
            self.size = np.shape(self.processor(images=[blank])["pixel_values"][0])[:0:-1]
            self([blank])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DiscretaError(
                f"the feature model '{name}' gives no pooled features of an image "
                f"({first_line(error)}); name one such as facebook/dinov2-small"
            ) from error

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return features [N, D] of the whole images."""
        features = []
        for start in range(0, len(images), 8):
            pixels = self._pixels(images[start : start + 8])
            output = self.model(pixel_values=pixels.to(self.model.device))
            features.append(output.pooler_output.flatten(1).cpu())
        return torch.cat(features).numpy().astype(float)

    def distances(self, generated: np.ndarray, real: np.ndarray) -> dict[str, float | str]:
        """Row i of `generated` was drawn from the caption of row i of `real`."""
        return {
            **kernel_distance(generated, real),
            "kernel_distance_count": len(real),
            "feature_frechet_distance": frechet_distance(generated, real),
            "feature_model": self.name,
        }

    def _pixels(self, images: Sequence[Image.Image]) -> Tensor:
        """Return the model's input. Left to itself, the processor would cut the borders off."""
        batch = [image.resize(self.size, Image.Resampling.BICUBIC) for image in images]
        if timm_config := getattr(self.processor, "data_config", None):  # timm's takes no options
            mean, deviation = (np.array(timm_config[key]) for key in ("mean", "std"))
            pixels = (np.array(batch) / 255 - mean) / deviation
            return torch.from_numpy(pixels).permute(0, 3, 1, 2).float()
        options = {"do_resize": False, "do_center_crop": False}
        return self.processor(images=batch, return_tensors="pt", **options)["pixel_values"]


class ClipJudge:
    def __init__(self, name: str, device: torch.device) -> None:
        source = Source.find("CLIP model", name)
        self.model = source.load_weights(transformers.CLIPModel, dtype=torch.float32).to(device)
        self.tokenizer = source.load(transformers.AutoTokenizer)
        self.processor = source.load(transformers.AutoImageProcessor)

    @torch.no_grad()
    def __call__(
        self, generated: Sequence[Image.Image], real: Sequence[Image.Image], captions: Sequence[str]
    ) -> dict[str, float]:
        """Return clip_ratio and its interval. Both lists of images follow `captions`."""
        starts = range(0, len(captions), 32)
        texts = torch.cat([self._embed_texts(captions[i : i + 32]) for i in starts])
        ours, theirs = (
            (torch.cat([self._embed_images(images[i : i + 32]) for i in starts]) @ texts.T).cpu()
            for images in (generated, real)
        )
        return clip_ratio(ours.numpy(), theirs.numpy())

    def _embed_texts(self, texts: Sequence[str]) -> Tensor:
        model = self.model
        limit = model.config.text_config.max_position_embeddings
        tokens = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=limit, return_tensors="pt"
        ).to(model.device)
        output = model.text_model(tokens["input_ids"], tokens["attention_mask"])
        return F.normalize(model.text_projection(output.pooler_output))

    def _embed_images(self, images: Sequence[Image.Image]) -> Tensor:
        pixels = self.processor(images=list(images), return_tensors="pt")["pixel_values"]
        output = self.model.vision_model(pixels.to(self.model.device))
        return F.normalize(self.model.visual_projection(output.pooler_output))
