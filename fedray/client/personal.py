"""A client's own model is put together here, and gets the further training of FedRep, Ditto and fine-tuning."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedray.base.determinism import seeded
from fedray.base.randomness import stream
from fedray.base.vectors import Vector, Weights
from fedray.federation.experiment import Experiment
from fedray.methods.algorithms import Correction
from fedray.training.feed import Feed
from fedray.training.personal import Ditto, FedRep, FineTune
from fedray.training.settings import Local
from fedray.training.trainer import LocalJob, Trainer


def own_model(experiment: Experiment, model: Weights, personal: Vector | None) -> Weights:
    """Give the global model with a client's own tensors in it. Before its first accepted update it has none."""
    return model if personal is None else experiment.personal.put_into(model, personal)


class FurtherTraining:
    """It is on the task's own loss, and no algorithm corrects it."""

    def __init__(self, experiment: Experiment, trainer: Trainer, feed: Feed, wanted: Callable[[], bool]) -> None:
        self.experiment = experiment
        self.local = experiment.settings.local
        self.trainer = trainer
        self.feed = feed
        self.wanted = wanted

    def of_heads(self, method: FedRep, jobs: list[LocalJob], lr: float) -> list[Weights]:
        model = self.experiment.model
        body = frozenset(slot.name for slot in model.layout.parameters) - method.local_tensors(model)
        return self._trained([replace(job, frozen=body) for job in jobs], method.further(self.local), lr)

    def pulled_toward(self, method: Ditto, jobs: list[LocalJob], downloads: list[Weights], lr: float) -> list[Weights]:
        """The pull `λ (w − x)` is `λ (w − v) + λ (v − x)`, where `v` is the personal model that a job starts from."""
        pulled = []
        for job, download in zip(jobs, downloads):
            offset = np.float32(method.lam) * (job.start.parameters - download.parameters)
            pulled.append(replace(job, correction=Correction(method.lam, offset)))
        return self._trained(pulled, method.further(self.local), lr)

    def fine_tuned(self, method: FineTune, model: Weights, client: int, rows: np.ndarray) -> Weights:
        """One global model always gives a client the same model, whether it is then scored or exported."""
        tuning = method.tuning(self.local)
        job = LocalJob(model, rows, stream(self.experiment.settings.seed, "fine-tuning", client))
        [tuned] = self._trained([job], tuning, tuning.lr)
        return tuned

    def _trained(self, jobs: list[LocalJob], local: Local, lr: float) -> list[Weights]:
        with seeded(jobs[0].rng, self.trainer.network.device):
            return self.trainer.train(jobs, self.feed, local, lr, self.wanted).models(jobs)
