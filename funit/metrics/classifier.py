"""Judging classes: a linear classifier on frozen features, and the scores read from it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leftmod.utils.extras import optional

PENALTY = 10  # Of the squared weights, against the summed log loss.


class Classifier:
    """Fitted to each class's features [n, d]. Classes weigh alike, however many each has."""

    def __init__(self, classes: Sequence[Tensor], weights: Tensor | None = None) -> None:
        features = torch.cat(list(classes))
        labels = torch.repeat_interleave(torch.tensor([len(each) for each in classes]))
        self.mean = features.mean(0)
        self.spread = (features - self.mean).std() + 1e-12
        self.model = optional("sklearn.linear_model").LogisticRegression(
            alpha=PENALTY, class_weight="balanced", tol=1e-3, max_iter=1000
        )
        self.model.fit(self._scaled(features), labels.numpy(), sample_weight=weights)

    def __call__(self, features: Tensor) -> Tensor:
        """Return probabilities [n, classes]."""
        return torch.from_numpy(self.model.predict_proba(self._scaled(features))).double()

    def _scaled(self, features: Tensor) -> object:
        return ((features - self.mean) / self.spread).numpy()


class Tally:
    """Top-1 and top-5 accuracy and the inception score (equation 7), from running sums."""

    def __init__(self) -> None:
        self.count = self.first = self.in_five = 0
        self.entropy, self.total = 0.0, torch.zeros((), dtype=torch.float64)

    def add(self, probabilities: Tensor, label: int) -> None:
        places = (probabilities >= probabilities[:, label, None]).sum(1)  # A tie counts against.
        self.count += len(places)
        self.first += int((places == 1).sum())
        self.in_five += int((places <= 5).sum())
        self.entropy += float(torch.special.entr(probabilities).sum())
        self.total = self.total + probabilities.sum(0)

    def scores(self) -> dict[str, float]:
        overall = float(torch.special.entr(self.total / self.count).sum())
        return {
            "top1": self.first / self.count,
            "top5": self.in_five / self.count,
            "is": math.exp(overall - self.entropy / self.count),
        }
