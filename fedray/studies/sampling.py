"""Drawing each trial's settings with TPE, in a way that neither a kill nor many actors can spoil."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.trial import TrialState

from fedray.base.randomness import stream
from fedray.studies.space import RANDOM_TRIALS, Range, StudyFile


def draw(trial: optuna.Trial, file: StudyFile) -> dict[str, Any]:
    """Return a value for each key that the trial uses.

    Optuna does not store its sampler's state. So every draw has a seed of its own, and depends on nothing but the
    trial's number and the trials before it, even if a kill came between two keys.
    """

    def reseed(purpose: str) -> None:
        seed = int(stream(file.sampler_seed, purpose, trial.number).integers(2**32))
        trial.study.sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=RANDOM_TRIALS, constant_liar=len(file.objectives) == 1
        )

    def suggest(key: str, spec: Range, whole: bool) -> Any:
        reseed(key)
        if spec.choices is not None:
            return trial.suggest_categorical(key, spec.choices)
        assert spec.low is not None and spec.high is not None
        if whole:
            return trial.suggest_int(key, int(spec.low), int(spec.high), step=int(spec.step or 1), log=spec.log)
        return trial.suggest_float(key, spec.low, spec.high, step=spec.step, log=spec.log)

    reseed("all keys together")
    _ = trial.relative_params  # Reading this makes TPE draw the keys that it models jointly.
    return file.draw(suggest)


class Admission:
    """TPE draws at random until it has some results, so further trials wait for those instead of being random too."""

    def __init__(self, study: optuna.Study, lock: threading.Condition) -> None:
        self.study = study
        self.lock = lock
        self.running = 0
        self.is_broken = False

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Wait until one more trial may run. Yield False if another has meanwhile ended the search with an error."""
        with self.lock:
            self.lock.wait_for(self._has_room)
            self.running += 1
        try:
            yield not self.is_broken
        except BaseException:
            self.is_broken = True
            raise
        finally:
            with self.lock:
                self.running -= 1
                self.lock.notify_all()

    def _has_room(self) -> bool:
        results = len(self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED]))
        return results >= RANDOM_TRIALS or results + self.running < RANDOM_TRIALS
