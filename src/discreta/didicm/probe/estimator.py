"""The Bayes head as a scikit-learn classifier."""

from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from discreta.didicm.probe.fitting import fit_probe


class DiDiCMClassifier(ClassifierMixin, BaseEstimator):
    """The head of the `photos` recipe, for any matrix of features.

    `wrong_labels` is the share of the labels that is wrong, and is estimated if it is None.
    With `balance`, the probabilities are those for equally likely classes.

    After `fit`, `wrong_labels_` is the estimated share, and `suspects_` has the indices of that
    many samples, the most suspect first. `label_proba_` [N, K] holds the probability of each
    training sample's true class, given its features and its label.
    """

    def __init__(
        self, wrong_labels: float | None = None, balance: bool = True, random_state: Any = 0
    ) -> None:
        self.wrong_labels = wrong_labels
        self.balance = balance
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y has only one class, and a classifier needs two or more")
        wrong, most = self.wrong_labels, 1 - 1 / len(classes)
        if wrong is not None and not (isinstance(wrong, Real) and 0 <= float(wrong) < most):
            raise ValueError(f"wrong_labels is {wrong!r}; give None, or a share below {most:.3g}")
        if not isinstance(self.balance, bool | np.bool_):
            raise ValueError(f"balance is {self.balance!r}; give True or False")
        scaler = StandardScaler().set_output(transform="default").fit(X)
        probe = fit_probe(
            torch.from_numpy(scaler.transform(X)).float(),
            torch.from_numpy(labels).long(),
            len(classes),
            np.random.default_rng(check_random_state(self.random_state).randint(2**31)),
            wrong,
        )
        bias = probe.bias - probe.shares.log() if self.balance else probe.bias
        self.classes_ = classes
        self.coef_ = probe.weight.numpy() / scaler.scale_
        self.intercept_ = bias.numpy() - self.coef_ @ scaler.mean_
        review = probe.review
        if wrong == 0:
            review = replace(review, wrong=torch.zeros_like(review.wrong))
        self.wrong_labels_ = review.estimate / len(y) if wrong is None else float(wrong)
        self.suspects_ = review.suspects.numpy()
        self.label_proba_ = review.labels[:].numpy()
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the clean label's distribution, at which the exact sampler would end."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        return special.softmax(X @ self.coef_.T + self.intercept_, 1)

    def predict(self, X: Any) -> np.ndarray:
        probs = self.predict_proba(X)
        return self.classes_[probs.argmax(1)]
