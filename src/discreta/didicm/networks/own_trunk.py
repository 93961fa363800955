"""A user's own backbone, as the trunk under one of the stock heads."""

from torch import Tensor, nn

from discreta.didicm.config import CUSTOM_BACKBONE
from discreta.didicm.networks.trial import measured_width
from discreta.training.contents import identity_of


class OwnTrunk(nn.Module):
    def __init__(self, module: nn.Module, image_size: int) -> None:
        super().__init__()
        self.module = module.cpu()
        self.identity = identity_of(module)
        """Beside the weights, this tells the feature cache one backbone from another."""
        self.num_features = measured_width(self, CUSTOM_BACKBONE, image_size, count=2)

    def forward(self, images: Tensor) -> Tensor:
        features = self.module(images.contiguous())  # `view` refuses batches with channels last
        is_squeezed = isinstance(features, Tensor) and features.ndim == 1 and images.shape[0] == 1
        return features[None] if is_squeezed else features
