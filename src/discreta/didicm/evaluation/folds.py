"""The out-of-fold logits that a frozen probe's run keeps, so that it can be evaluated again."""

from pathlib import Path

from discreta.data.content import same_data
from discreta.didicm.migrations import FOLDS
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.probe.logits import FoldLogits, Logits
from discreta.training.checkpoints import Checkpoint, Checkpoints
from discreta.training.run_folder import FIT


def out_of_fold(classifier: Classifier, run: Path | None) -> Logits | None:
    """Return the training images' out-of-fold logits, if the `run` has this model's."""
    if run is None:
        return None
    if (run / FIT).exists():
        tensors, facts = FOLDS.read(run / FIT)
    elif classifier.config.model.frozen and (path := Checkpoints(run).path(0)).exists():
        earlier = Checkpoint.read(path)  # where an earlier release kept them
        tensors, facts = earlier.parts["task"], earlier.progress
    else:
        return None
    own = classifier.data_fingerprint  # a model of a Python data set has none
    if own is not None and not same_data(facts.get("data_fingerprint"), own):
        return None
    return tensors["out_of_fold"] if "out_of_fold" in tensors else FoldLogits(**tensors)
