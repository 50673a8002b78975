"""Accuracy and AUC as MedMNIST defines them, balanced accuracy, and the loss."""

import numpy as np

METRICS = ("accuracy", "balanced_accuracy", "auc", "loss")


def probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    return np.exp(_log_probabilities(logits, multi_label))


def measure(logits: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
    """Classes that the labels lack are left out of the means; with no class left, a metric is None."""
    multi_label = labels.ndim == 2
    logs = _log_probabilities(logits, multi_label)
    if multi_label:
        truth = labels.astype(bool)
        accuracy = ((logits > 0) == truth).mean()
        balanced = (recall(logits, labels) + recall(-logits, 1 - labels)) / 2
        loss = -np.where(truth, logs, logs - logits).mean()
    else:
        truth = labels[:, None] == np.arange(logits.shape[1])
        accuracy = (logits.argmax(axis=1) == labels).mean()
        balanced = recall(logits, labels)
        loss = -logs[truth].mean()
    areas = np.array([_area(scores, positive) for scores, positive in zip(logs.T, truth.T)])
    return dict(zip(METRICS, (float(accuracy), _mean(balanced), _mean(areas), float(loss))))


def recall(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each class, the share of its images that are found; NaN if it has none."""
    classes = logits.shape[1]
    if labels.ndim == 2:
        found, total = ((logits > 0) & (labels > 0)).sum(axis=0), labels.sum(axis=0)
    else:
        found = np.bincount(labels[logits.argmax(axis=1) == labels], minlength=classes)
        total = np.bincount(labels, minlength=classes)
    return np.divide(found, total, out=np.full(classes, np.nan), where=total > 0)


def client_accuracies(recalls: np.ndarray, class_counts: np.ndarray) -> np.ndarray:
    """Each class's recall, weighted by each client's class mix; NaN for a client with no tested class."""
    counts = class_counts * ~np.isnan(recalls)
    totals = counts.sum(axis=1)
    return np.divide(counts @ np.nan_to_num(recalls), totals, out=np.full(len(counts), np.nan), where=totals > 0)


def worst_tenth(accuracies: np.ndarray) -> float | None:
    known = np.sort(accuracies[~np.isnan(accuracies)])
    return _mean(known[: -(-len(known) // 10)])


def _log_probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    logits = logits.astype(np.float64)
    if multi_label:
        return -np.logaddexp(0, -logits)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def _area(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with ties as a half."""
    if positive.all() or not positive.any():
        return np.nan
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / (2 * len(negatives)))


def _mean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))
