"""These are the metrics of classification. Accuracy and AUC are as MedMNIST defines them.

Targets are a class for each example or, for multi-label data, a 0 or 1 for each class.
A class that the examples lack is left out of the means over classes.
"""

from typing import NamedTuple

import numpy as np

from fedray.tasks.metrics import NOT_NEGATIVE, SHARE, Mean, Metric, mean_of_known


def probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    return np.exp(_log_probabilities(logits, multi_label))


class Accuracy(Mean):
    bounds = SHARE

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        right = (outputs > 0) == targets if targets.ndim == 2 else outputs.argmax(axis=1) == targets
        return np.array([right.sum(), right.size])


class Loss(Mean):
    """This is the plain cross-entropy, whatever loss is trained on, so that runs can be compared."""

    lower_is_better = True
    bounds = NOT_NEGATIVE

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        logs = _log_probabilities(outputs, multi_label=targets.ndim == 2)
        if targets.ndim == 2:
            losses = -np.where(targets, logs, logs - outputs)
        else:
            losses = -logs[np.arange(len(targets)), targets]
        return np.array([losses.sum(), losses.size])


class Hits(NamedTuple):
    """Each class has `total` examples, of which the model finds `found`."""

    found: np.ndarray
    total: np.ndarray

    @property
    def rates(self) -> np.ndarray:
        """A class with no examples gets NaN."""
        return np.divide(self.found, self.total, out=np.full(len(self.total), np.nan), where=self.total > 0)


class BalancedAccuracy(Metric):
    """The statistic holds the `Hits` of each class's examples and, for multi-label data, of its counter-examples."""

    bounds = SHARE

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if targets.ndim == 2:
            present = targets > 0
            positives = Hits(((outputs > 0) & present).sum(axis=0), present.sum(axis=0))
            negatives = Hits(((outputs < 0) & ~present).sum(axis=0), (~present).sum(axis=0))
            return np.array([positives, negatives])
        classes = outputs.shape[1]
        found = np.bincount(targets[outputs.argmax(axis=1) == targets], minlength=classes)
        return np.array([Hits(found, np.bincount(targets, minlength=classes))])

    def result(self, statistic: np.ndarray) -> float | None:
        return mean_of_known(np.mean([Hits(*hits).rates for hits in statistic], axis=0))


class Scored(NamedTuple):
    """These are some examples' log-probabilities, as examples × classes, and their targets."""

    scores: np.ndarray
    targets: np.ndarray

    @classmethod
    def joined(cls, parts: list["Scored"]) -> "Scored":
        return cls(np.concatenate([part.scores for part in parts]), np.concatenate([part.targets for part in parts]))

    def of_class(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """Give a class's scores on its own examples and, sorted, on all the others."""
        positive = self.targets[:, label] > 0 if self.targets.ndim == 2 else self.targets == label
        return self.scores[positive, label], np.sort(self.scores[~positive, label])


class Auc(Metric):
    """An exact AUC ranks all the scores together, so its statistic is a list of `Scored` and not a sum."""

    bounds = SHARE

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> list[Scored]:
        return [Scored(_log_probabilities(outputs, multi_label=targets.ndim == 2), targets)]

    def result(self, statistic: list[Scored]) -> float | None:
        scored = Scored.joined(statistic)
        return mean_of_known(np.array([_area(*scored.of_class(label)) for label in range(scored.scores.shape[1])]))


class Auprc(Auc):
    """This is the average precision. With two classes it is the second's, and else the mean over classes."""

    def result(self, statistic: list[Scored]) -> float | None:
        scored = Scored.joined(statistic)
        labels = _scored_classes(scored.scores.shape[1], multi_label=scored.targets.ndim == 2)
        return mean_of_known(np.array([_average_precision(*scored.of_class(label)) for label in labels]))


class F1(Metric):
    """With two classes it is the second's, and else the mean over classes that occur or are predicted.

    The statistic has a row of hits and one of all occurrences and predictions, for each class that counts.
    """

    bounds = SHARE

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        classes = outputs.shape[1]
        if targets.ndim == 2:
            hits = ((outputs > 0) & (targets > 0)).sum(axis=0)
            mentions = (outputs > 0).sum(axis=0) + targets.sum(axis=0)
        else:
            predicted = outputs.argmax(axis=1)
            hits = np.bincount(targets[predicted == targets], minlength=classes)
            mentions = np.bincount(np.concatenate([predicted, targets]), minlength=classes)
        return np.array([hits, mentions])[:, _scored_classes(classes, multi_label=targets.ndim == 2)]

    def result(self, statistic: np.ndarray) -> float | None:
        return mean_of_known(2 * Hits(*statistic).rates)


def _scored_classes(classes: int, multi_label: bool) -> list[int]:
    return [1] if classes == 2 and not multi_label else list(range(classes))


def _average_precision(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Take the mean, over the positives, of the precision among all examples that score as high."""
    if not len(positives):
        return np.nan
    positives = np.sort(positives)
    hits = len(positives) - np.searchsorted(positives, positives)
    false_alarms = len(negatives) - np.searchsorted(negatives, positives)
    return float((hits / (hits + false_alarms)).mean())


def _log_probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    logits = logits.astype(np.float64)
    if multi_label:
        return -np.logaddexp(0, -logits)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def _area(positives: np.ndarray, negatives: np.ndarray) -> float:
    """This is the chance that a positive outscores a negative, with ties as a half."""
    if not len(positives) or not len(negatives):
        return np.nan
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / (2 * len(negatives)))
