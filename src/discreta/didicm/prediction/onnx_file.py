"""A classifier as one ONNX file: from pixels, through the sampler, to calibrated probabilities."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from discreta.data.decoding import BACKGROUND
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.prediction.calibration import PROBABILITY_FLOOR
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import device_of, encode, posterior
from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike, check_replaceable, replacing, writable_folder

FORMAT = "discreta.classifier.onnx"
VERSION = 2
_MOST_BYTES = 2**31 - 2**24  # of a protobuf message, less room for the graph
_PREPARATION = {"image_size", "crop", "crop_rule", "interpolation", "page", "pixel_range"}


class _Whole(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier, self.network = classifier, classifier.network

    def forward(self, pixels: Tensor) -> Tensor:
        probs = posterior(self.classifier, encode(self.classifier, pixels.float())).probs
        if (temperature := self.classifier.calibration.temperature) == 1:
            return probs
        return (probs.clamp_min(PROBABILITY_FLOOR).log() / temperature).softmax(1)


def export_onnx(classifier: Classifier, out: PathLike) -> None:
    """Write a classifier that is on the CPU. Only an earlier export is ever replaced."""
    out = Path(out).expanduser()
    _check(classifier, out)
    config, size = classifier.config, Preprocessing.of(classifier.config).size
    axes = {0: "N"}
    shape = (size, size)
    if config.data.crop_rule == "native":
        axes |= {1: "H", 2: "W"}
        shape = (2 * size, 3 * size)  # the exporter would fix sides that are equal, or one patch
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                _Whole(classifier).eval(),
                (torch.zeros(2, *shape, 3, dtype=torch.uint8),),
                input_names=["pixels"],
                output_names=["probabilities"],
                dynamic_shapes=(axes,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise DiscretaError(f"torch cannot export {config.model.backbone}: {cause}") from error
    assert program is not None
    model = program.model
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        graph.metadata_props.clear()
        for node in graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with the paths of this machine
    preparation = config.data.model_dump(include=_PREPARATION)
    preparation |= {"background": BACKGROUND, "resolution": config.degrade.resolution}
    model.producer_name = FORMAT
    model.metadata_props.update(
        format_version=str(VERSION),
        classes=json.dumps(classifier.classes),
        preparation=json.dumps(preparation),
    )
    with replacing(out) as scratch:
        # torch's own `save` moves weights of more than 1,536 MiB to a second file, whatever we ask.
        scratch.write_bytes(program.model_proto.SerializeToString())


def _check(classifier: Classifier, out: Path) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise DiscretaError(
            "export needs the extra 'onnx': pip install onnx onnxscript onnxruntime"
        )
    if device_of(classifier).type != "cpu":
        raise DiscretaError('export needs the model on the CPU: Classifier.load(run, "cpu")')
    sampler = classifier.config.sampler
    if classifier.config.model.objective == "didicm" and (
        sampler.method == "cl" or (sampler.method == "cp" and sampler.label_choice == "sample")
    ):
        raise DiscretaError(
            "this model's sampler draws random labels, which no other runtime would repeat; run "
            "its train command again with sampler.method=cp sampler.label_choice=argmin"
        )
    if sum(tensor.nbytes for tensor in classifier.network.state_dict().values()) > _MOST_BYTES:
        raise DiscretaError("this model is larger than the 2 GB that one ONNX file can hold")
    writable_folder(out.parent)
    check_replaceable(out)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter tells of its own deprecations, and of packages that it does without."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
