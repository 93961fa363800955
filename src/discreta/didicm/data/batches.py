"""Training batches: augmented pictures, their labels, and the randomness of their noise."""

import numpy as np
import torch

from discreta.data.images import ArrayImages
from discreta.data.labelled import Labelled
from discreta.data.order import ShuffledOrder
from discreta.didicm.config import AugmentSection
from discreta.didicm.data.augment import mix, picture_transforms, shift_and_flip
from discreta.didicm.data.preprocessing import Preprocessing, to_pixels
from discreta.randomness import Stream
from discreta.training.task import Batch


class LabelledBatches:
    def __init__(
        self,
        data: Labelled,
        preprocessing: Preprocessing,
        augment: AugmentSection,
        batch_size: int,
        draws: int,
        seed: int,
    ) -> None:
        self.data, self.preprocessing, self.augment = data, preprocessing, augment
        self.draws, self.seed = draws, seed
        self.order = ShuffledOrder(len(data), batch_size, seed, augment.repeats)
        self.reads_files = not isinstance(data.images, ArrayImages)
        self.transforms = picture_transforms(augment, preprocessing)

    def load(self, step: int, indices: np.ndarray, part: slice) -> Batch:
        pictures = []
        places = np.arange(len(indices))[part]
        if len(places) == 1:  # BatchNorm needs two; the mean loss of two views is the image's
            places = places.repeat(2)
        for index in indices[places]:
            picture = self.data.load(index)
            for transform in self.transforms:
                picture = transform(picture)
            pictures.append(self.preprocessing.degrade(picture, int(self.data.rows[index])))
        pixels, share = mix(shift_and_flip(to_pixels(pictures), self.augment), self.augment)
        generator = np.random.default_rng([self.seed, Stream.TRAINING_NOISE, step])
        uniform = generator.random((len(indices), self.draws, 2), np.float32)
        return {
            "pixels": pixels,
            "labels": torch.from_numpy(self.data.labels[indices[places]]),
            "indices": torch.from_numpy(indices[places]),
            "own_share": torch.tensor(share),
            "uniform": torch.from_numpy(uniform[places]),
        }
