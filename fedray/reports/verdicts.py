"""What a run's result means, in words. The terminal and the run's page say the same."""

from collections.abc import Mapping
from typing import Any

from fedray.reports.wording import counted, listing, metric_name, score_text

FAR_BELOW = 0.05
"""The last model is far below the best when it trails it by this much in accuracy, balanced accuracy or AUC."""
SCORES = ("accuracy", "balanced_accuracy", "auc")
_CLEAR_GAIN = 0.05
_RANKS_AT_ALL = 0.6
_RANKS_WELL = 0.7
"""A model's AUC must reach the first of these for it to have learnt, and the second to make up for its accuracy."""
_WELL_BALANCED = 0.65
"""No constant has a balanced accuracy above a half."""

Result = Mapping[str, Any]


def warnings(result: Result, best_is_saved: bool = True) -> list[str]:
    """Return a text for each reason not to trust the last model, given the run's `result.json`."""
    return [text for text in (far_below_best(result, best_is_saved), no_better_than_constant(result)) if text]


def far_below_best(result: Result, best_is_saved: bool = True) -> str | None:
    for key in (f"test_{score}" for score in SCORES):
        last = result.get(key)
        best = result.get(f"best_{key}")
        if last is None or best is None or round(best - last, 9) < FAR_BELOW:
            continue
        text = (
            f"The last model is far below the best: its {metric_name(key)} is {last:.3f}, "
            f"where round {result['best_round']} had {best:.3f}."
        )
        if best_is_saved:
            text += " That round's model is in best.safetensors, and `fedray predict --best` uses it."
        return text
    return None


def no_better_than_constant(result: Result) -> str | None:
    split = measured_split(result)
    accuracy = result.get(f"{split}_accuracy")
    constant = result.get(f"constant_{split}_accuracy")
    if accuracy is None or constant is None or _beats(accuracy, constant):
        return None
    degree = "no" if accuracy <= constant + 1e-9 else "hardly"
    text = (
        f"The last model is {degree} better than a constant: its {metric_name(f'{split}_accuracy')} is "
        f"{accuracy:.3f}, and always answering the commonest class gets {constant:.3f}."
    )
    if _finds_rare_classes(result):
        balanced = result[f"{split}_balanced_accuracy"]
        text += f" Its balanced accuracy is {balanced:.3f}, though, so it does find the rarer classes."
    elif _ranks_well(result):
        text += f" Its AUC is {result[f'{split}_auc']:.3f}, so its probabilities do tell the classes apart."
    return text


def learning(result: Result, classes: int, multi_label: bool) -> str:
    """Say whether the run learnt, and what it reached."""
    split = measured_split(result)
    chance = 1 / 2 if multi_label else 1 / classes
    reached = []
    for score, baseline in _baselines(result, split, chance).items():
        if result.get(f"{split}_{score}") is not None:
            reached.append(f"{metric_name(score)} is {score_text(result[f'{split}_{score}'])}{baseline}")
    rounds = counted(result["rounds"], "round")
    return f"{_opening(result, split, chance)} After {rounds}, its {metric_name(split)} {listing(reached)}."


def _opening(result: Result, split: str, chance: float) -> str:
    constant = result.get(f"constant_{split}_accuracy") or chance

    def is_useful(prefix: str) -> bool:
        accuracy, balanced, auc = (result.get(f"{prefix}_{score}") for score in SCORES)
        if accuracy is None or not _beats(accuracy, constant):
            return False
        return (balanced is None or _beats(balanced, chance)) and (auc is None or auc >= _RANKS_AT_ALL)

    if is_useful(split):
        return "The model learnt, and then lost ground." if far_below_best(result) else "The model learnt."
    if is_useful("best_test") and far_below_best(result):
        return "The model learnt, and then collapsed."
    if _finds_rare_classes(result):
        return "The model learnt to tell the classes apart, but its accuracy is no better than a constant's."
    if _ranks_well(result):
        return "The model learnt to rank the classes, but its answers are no better than a constant."
    return "The model did not learn."


def measured_split(result: Result) -> str:
    """A study's trials are not measured on the test split."""
    return "test" if "test_accuracy" in result else "val"


def _baselines(result: Result, split: str, chance: float) -> dict[str, str]:
    constant = result.get(f"constant_{split}_accuracy")
    return {
        "accuracy": "" if constant is None else f" (a constant gets {constant:.3f})",
        "balanced_accuracy": f" (chance is {chance:.3f})",
        "auc": "",
    }


def _beats(score: float, baseline: float) -> bool:
    """A gain counts once it is a twentieth of the baseline, or of the room above it if that is less."""
    return score - baseline > _CLEAR_GAIN * min(baseline, 1 - baseline)


def _finds_rare_classes(result: Result) -> bool:
    """Where one class is far the commonest, a useful model can have a lower accuracy than a constant."""
    return (result.get(f"{measured_split(result)}_balanced_accuracy") or 0) >= _WELL_BALANCED


def _ranks_well(result: Result) -> bool:
    return (result.get(f"{measured_split(result)}_auc") or 0) >= _RANKS_WELL
