"""These passes over data leave the model as it is: predictions, guide gradients and sensitivities."""

import numpy as np
import torch

from fedray.base.randomness import stream
from fedray.base.vectors import Weights
from fedray.methods.weighting import GuidePass
from fedray.training import batches
from fedray.training.batches import StepRows, client_means
from fedray.training.feed import Feed
from fedray.training.network import Mode
from fedray.training.settings import Local
from fedray.training.trainer import LocalJob, Trainer

SENSITIVITY_DECAY = 0.95
_ACTIVATIONS_IN_A_BATCH = {"cpu": 2**20, "cuda": 2**26}


def logits(trainer: Trainer, weights: Weights, feed: Feed, rows: np.ndarray) -> np.ndarray:
    facts = trainer.network.facts
    size = min(max(_ACTIVATIONS_IN_A_BATCH[facts.device] // facts.activations, 8), 1024)
    with trainer.loaded([weights], Mode.PREDICT) as model, torch.no_grad():
        steps = (StepRows.of_one_client(rows[start : start + size]) for start in range(0, len(rows), size))
        return torch.cat([model.forward(feed.batch(step).inputs)[:, 0] for step in steps]).cpu().numpy()


def guide_pass(trainer: Trainer, weights: Weights, feed: Feed, batch_size: int) -> GuidePass:
    """Take the gradient of the mean loss over the whole guide set, in a fixed shuffled order."""
    order = stream(0, "guide order").permutation(len(feed.examples))
    mean_loss = 0.0
    with trainer.loaded([weights], Mode.SCORE) as model:
        for start in range(0, len(order), batch_size):
            inputs, targets = feed.batch(StepRows.of_one_client(order[start : start + batch_size]))
            loss = feed.losses(model.forward(inputs), targets).sum() / len(order)
            model.backward(loss)
            mean_loss += loss.item()
        vector = model.take_gradients()[0].cpu().numpy()
    layout = trainer.network.layout
    gradients = [
        vector[segment].reshape((slot.shape[0], -1) if len(slot.shape) > 1 else -1)
        for slot, segment in zip(layout.parameters, layout.segments)
    ]
    return GuidePass(mean_loss, gradients, [slot.block for slot in layout.parameters])


def sensitivities(trainer: Trainer, jobs: list[LocalJob], feed: Feed, local: Local) -> np.ndarray:
    """Take Elastic's running mean of |∇ mean(output²)| over one epoch, as jobs × entries."""
    one_epoch = local.model_copy(update={"epochs": 1, "steps": None})
    means = torch.zeros(len(jobs), trainer.network.layout.size, device=feed.device)
    with trainer.loaded([job.start for job in jobs], Mode.SCORE) as models:
        for step in batches.steps([job.rows for job in jobs], [job.rng for job in jobs], one_epoch, feed.axes):
            counts = step.uneven_counts(feed.device)
            squares = models.forward(feed.batch(step).inputs, counts).square().mean(2)
            models.backward(client_means(squares, counts).sum())
            active = len(step.counts)
            means[:active].lerp_(models.take_gradients()[:active].abs_().to(means), 1 - SENSITIVITY_DECAY)
    return means.cpu().numpy()
