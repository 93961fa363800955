"""FID and KID as papers take them: torch-fidelity's network, weights, resizing and formulas."""

import hashlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike, existing
from discreta.randomness import borrowed_generators

LAYER = "2048"
_PUBLISHED_SHA256 = "6726825d"  # its first digits, which the file's name ends with
_KID_SUBSET = 1000
_BATCH = 32


class InceptionJudge:
    """The Inception-v3 of 2015, which scales each image to 299 px as TensorFlow 1 did."""

    def __init__(self, weights: PathLike | None, device: torch.device) -> None:
        """`weights` is a file to use in place of torch-fidelity's download."""
        if not importlib.util.find_spec("torch_fidelity"):
            raise DiscretaError("FID needs torch-fidelity; in a clone, run: pip install '.[fid]'")
        file = None if weights is None else existing(weights)
        self.device = device
        self.network = _load(file).to(device)
        self.is_published = file is None or _sha256(file).startswith(_PUBLISHED_SHA256)

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return features [N, 2048] of images of one size."""
        pixels = torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)
        features = [self.network(batch.to(self.device))[0].cpu() for batch in pixels.split(_BATCH)]
        return torch.cat(features).numpy()

    def distances(self, generated: np.ndarray, real: np.ndarray) -> dict[str, float]:
        """Return FID, and KID's mean and standard deviation over 100 random subsets."""
        from torch_fidelity import metric_fid, metric_kid

        features = [torch.from_numpy(rows).double() for rows in (generated, real)]
        moments = map(metric_fid.fid_features_to_statistics, features)
        fid = metric_fid.fid_statistics_to_metric(*moments, verbose=False)
        subset = min(_KID_SUBSET, len(generated), len(real))
        kid = metric_kid.kid_features_to_metric(*features, kid_subset_size=subset, verbose=False)
        return {
            "fid": fid[metric_fid.KEY_METRIC_FID],
            "kid": kid[metric_kid.KEY_METRIC_KID_MEAN],
            "kid_std": kid[metric_kid.KEY_METRIC_KID_STD],
            "kid_subset_size": subset,
            "fid_count": len(generated),
            "fid_real_count": len(real),
            "fid_published_weights": self.is_published,
        }


@borrowed_generators()  # the network first draws random weights
def _load(file: Path | None) -> torch.nn.Module:
    from torch_fidelity.feature_extractor_inceptionv3 import (
        URL_INCEPTION_V3,
        FeatureExtractorInceptionV3,
    )

    try:
        if file:  # torch-fidelity would run any code in it
            torch.load(file, map_location="cpu", weights_only=True)
        return FeatureExtractorInceptionV3("inception-v3-compat", [LAYER], file)
    except Exception as error:  # downloading and unpickling raise errors of many families
        problem = (
            f"{file}: these are not the weights of torch-fidelity's Inception"
            if file
            else f"FID needs Inception's weights, and fetching them failed ({first_line(error)})"
        )
        raise DiscretaError(
            f"{problem}. Download {URL_INCEPTION_V3} and give it as --inception-weights FILE"
        ) from error


def _sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
