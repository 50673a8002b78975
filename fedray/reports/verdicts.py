"""What a run's result means, in words. The terminal and the run's page say the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedray.reports.wording import counted, headline_metrics, listing, metric_name, score_text
from fedray.storage.state import Record
from fedray.tasks.task import with_client_forms

CLASS_SCORES = ("accuracy", "balanced_accuracy", "auc")
"""A classifier is judged on all of these, since accuracy alone hides what happens to a rare class."""
_FAR_IN_SHARE = 0.05
_FAR_IN_SIZE = 0.1
"""The last model is far from the best when it trails by the first in a share, or by the second times another score."""
_CLEAR_GAIN = 0.05
_CLEAR_GAIN_IN_SHARE = 0.01
_RANKS_AT_ALL = 0.6
_RANKS_WELL = 0.7
"""A model's AUC must reach the first of these for it to have learnt, and the second to make up for its accuracy."""
_WELL_BALANCED = 0.65
"""No constant has a balanced accuracy above a half."""

_COLLAPSED = "The model learnt, and then collapsed."
_DID_NOT_LEARN = "The model did not learn."


@dataclass(frozen=True)
class Outcome:
    result: Mapping[str, Any]
    """This is the run's `result.json`."""
    directions: Mapping[str, str]
    """Each metric, the main one first, is better `higher` or `lower`."""
    chosen: str
    """The user chose this metric to judge the run by. It may be the main one."""

    @property
    def main(self) -> str:
        return next(iter(self.directions))

    @property
    def split(self) -> str:
        """A study's trials are not measured on the test split."""
        return "test" if f"test_{self.main}" in self.result else "val"

    @property
    def classifies(self) -> bool:
        return tuple(self.directions)[: len(CLASS_SCORES)] == CLASS_SCORES

    @property
    def judged(self) -> list[str]:
        return list(dict.fromkeys([*(CLASS_SCORES if self.classifies else [self.main]), self.chosen]))

    def score(self, metric: str, prefix: str = "") -> float | None:
        """Give the last model's score, or with a prefix that of the `best_` round or of a `constant_`."""
        return self.result.get(f"{prefix}{self.split}_{metric}")

    def gain(self, metric: str, score: float, baseline: float) -> float:
        return baseline - score if self._is_lower_better(metric) else score - baseline

    def is_share(self, metric: str, score: float) -> bool:
        """A score that rises from 0 to 1 is judged by differences, and any other by ratios."""
        return not self._is_lower_better(metric) and 0 <= score <= 1

    def _is_lower_better(self, metric: str) -> bool:
        return with_client_forms(self.directions)[metric] == "lower"

    def beats(self, score: float | None, baseline: float) -> bool:
        """Say whether a score of the main metric is clearly better than a baseline."""
        if score is None:
            return False
        if self.classifies:
            return _beats_share(score, baseline)
        least = _CLEAR_GAIN_IN_SHARE if self.is_share(self.main, baseline) else _CLEAR_GAIN * abs(baseline)
        return self.gain(self.main, score, baseline) > least

    def degree(self, score: float, baseline: float) -> str:
        """Say how much better a score of the main metric is than a baseline that it does not clearly beat."""
        return "no" if self.gain(self.main, score, baseline) <= 1e-9 * abs(baseline) else "hardly"


def warnings(outcome: Outcome, best_is_saved: bool = True) -> list[str]:
    """Return a text for each reason not to trust the last model."""
    return [text for text in (far_below_best(outcome, best_is_saved), no_better_than_constant(outcome)) if text]


def far_below_best(outcome: Outcome, best_is_saved: bool = True) -> str | None:
    for metric in outcome.judged:
        last = outcome.score(metric)
        best = outcome.score(metric, "best_")
        if last is None or best is None or last == best:
            continue
        far = _FAR_IN_SHARE if outcome.is_share(metric, best) else _FAR_IN_SIZE * abs(best)
        if outcome.gain(metric, best, last) < far * (1 - 1e-9):
            continue
        text = (
            f"The last model is far {'below' if last < best else 'worse than'} the best: its "
            f"{metric_name(f'test_{metric}')} is {score_text(last)}, "
            f"where round {outcome.result['best_round']} had {score_text(best)}."
        )
        if best_is_saved:
            text += " That round's model is in best.safetensors, and `fedray predict --best` uses it."
        return text
    return None


def no_better_than_constant(outcome: Outcome) -> str | None:
    score = outcome.score(outcome.main)
    constant = outcome.score(outcome.main, "constant_")
    if score is None or constant is None or outcome.beats(score, constant):
        return None
    answering = "answering the commonest class" if outcome.classifies else "giving one answer"
    text = (
        f"The last model is {outcome.degree(score, constant)} better than a constant: its "
        f"{metric_name(f'{outcome.split}_{outcome.main}')} is {score_text(score)}, "
        f"and always {answering} gets {score_text(constant)}."
    )
    if _finds_rare_classes(outcome):
        balanced = outcome.score("balanced_accuracy")
        text += f" Its balanced accuracy is {balanced:.3f}, though, so it does find the rarer classes."
    elif _ranks_well(outcome):
        text += f" Its AUC is {outcome.score('auc'):.3f}, so its probabilities do tell the classes apart."
    return text


def learning(outcome: Outcome, history: Sequence[Record], classes: int, multi_label: bool) -> str:
    """Say whether the run learnt, and what it reached."""
    chance = 1 / 2 if multi_label else 1 / classes
    constant = outcome.score(outcome.main, "constant_")
    evidence = ""
    if outcome.classifies:
        opening = _as_classifier(outcome, chance)
    elif constant is not None:
        opening = _against_constant(outcome, constant)
    else:
        opening, evidence = _against_first_evaluation(outcome, history)
    rounds = counted(outcome.result["rounds"], "round")
    return f"{opening} After {rounds}, its {metric_name(outcome.split)} {_reached(outcome, chance)}. {evidence}".strip()


def _reached(outcome: Outcome, chance: float) -> str:
    texts = []
    for metric in outcome.judged if outcome.classifies else headline_metrics(outcome.directions):
        score = outcome.score(metric)
        if score is None and metric != outcome.main:
            continue
        text = f"{metric_name(metric)} is {score_text(score)}"
        if (constant := outcome.score(metric, "constant_")) is not None:
            text += f" (a constant gets {score_text(constant)})"
        elif outcome.classifies and metric == "balanced_accuracy":
            text += f" (chance is {chance:.3f})"
        texts.append(text)
    return listing(texts)


def _learnt(outcome: Outcome) -> str:
    return "The model learnt, and then lost ground." if far_below_best(outcome) else "The model learnt."


def _against_constant(outcome: Outcome, constant: float) -> str:
    if outcome.beats(outcome.score(outcome.main), constant):
        return _learnt(outcome)
    if outcome.beats(outcome.score(outcome.main, "best_"), constant) and far_below_best(outcome):
        return _COLLAPSED
    return _DID_NOT_LEARN


def _against_first_evaluation(outcome: Outcome, history: Sequence[Record]) -> tuple[str, str]:
    """Give the verdict and its evidence. The first evaluation comes after some training, which may have been enough."""
    key = f"val_{outcome.main}"
    last = outcome.result[key]
    earlier = [line for line in history if line.get(key) is not None and line["round"] < outcome.result["rounds"]]
    if not earlier or last is None:
        return "It takes two evaluations to say whether the model learnt, and this run has fewer.", ""
    first = earlier[0][key]
    evidence = (
        f"Its {metric_name(key)} went from {score_text(first)} in round {earlier[0]['round']} to {score_text(last)}."
    )
    if outcome.beats(last, first):
        return _learnt(outcome), evidence
    if any(outcome.beats(line[key], first) for line in earlier) and far_below_best(outcome):
        return _COLLAPSED, evidence
    return f"The model is {outcome.degree(last, first)} better than at its first evaluation.", evidence


def _as_classifier(outcome: Outcome, chance: float) -> str:
    constant = outcome.score("accuracy", "constant_") or chance

    def is_useful(prefix: str) -> bool:
        accuracy, balanced, auc = (outcome.score(metric, prefix) for metric in CLASS_SCORES)
        if not outcome.beats(accuracy, constant):
            return False
        return (balanced is None or _beats_share(balanced, chance)) and (auc is None or auc >= _RANKS_AT_ALL)

    if is_useful(""):
        return _learnt(outcome)
    if is_useful("best_") and far_below_best(outcome):
        return _COLLAPSED
    if _finds_rare_classes(outcome):
        return "The model learnt to tell the classes apart, but its accuracy is no better than a constant's."
    if _ranks_well(outcome):
        return "The model learnt to rank the classes, but its answers are no better than a constant."
    return _DID_NOT_LEARN


def _beats_share(score: float, baseline: float) -> bool:
    """A gain counts once it is a twentieth of the baseline, or of the room above it if that is less."""
    return score - baseline > _CLEAR_GAIN * min(baseline, 1 - baseline)


def _finds_rare_classes(outcome: Outcome) -> bool:
    """Where one class is far the commonest, a useful model can have a lower accuracy than a constant."""
    return outcome.classifies and (outcome.score("balanced_accuracy") or 0) >= _WELL_BALANCED


def _ranks_well(outcome: Outcome) -> bool:
    return outcome.classifies and (outcome.score("auc") or 0) >= _RANKS_WELL
