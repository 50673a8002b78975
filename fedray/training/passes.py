"""These passes over data leave the model as it is: observations, guide gradients and sensitivities."""

import numpy as np
import torch

from fedray.base.errors import InputError
from fedray.base.randomness import stream
from fedray.base.vectors import Weights
from fedray.data.split import Batch
from fedray.methods.weighting import GuidePass
from fedray.tasks.task import Pass
from fedray.training.batches import StepRows, client_means
from fedray.training.feed import Feed
from fedray.training.network import Mode
from fedray.training.settings import Local
from fedray.training.trainer import LocalJob, Trainer

SENSITIVITY_DECAY = 0.95
_ACTIVATIONS_IN_A_BATCH = {"cpu": 2**20, "cuda": 2**26}
_MOST_ACTIVATIONS = 2**25


def observe(trainer: Trainer, weights: Weights, feed: Feed, rows: np.ndarray) -> np.ndarray:
    """Give what the task observes of each row."""
    facts = trainer.network.facts
    fitting = _ACTIVATIONS_IN_A_BATCH[facts.device] // facts.activations
    size = min(max(fitting, min(8, _MOST_ACTIVATIONS // facts.activations), 1), 1024)

    def batch(some: np.ndarray) -> Batch:
        return Batch(*(tensor[:, 0] for tensor in feed.batch(StepRows.of_one_client(some))))

    with trainer.loaded([weights], Mode.PREDICT) as model, torch.no_grad():
        lent = Pass(
            feed.examples, batch, lambda inputs: model.forward(inputs[:, None])[:, 0], feed.device, feed.scanned
        )
        return np.concatenate(
            [feed.task.observe(lent, rows[start : start + size]) for start in range(0, len(rows), size)]
        )


def rehearse(trainer: Trainer, weights: Weights, feed: Feed, rows: np.ndarray, local: Local) -> None:
    """Take one batch's loss and its gradient, so that a mistake in a user's own code shows before the run begins."""
    step = next(feed.steps([rows], [stream(0, "rehearsal")], local))
    with trainer.loaded([weights], Mode.TRAIN) as model:
        loss, _ = feed.mean_loss(model.forward, step)
        if not loss.requires_grad:
            raise InputError(
                "task.loss: the loss has no gradient. Compute it from the outputs, with PyTorch's functions."
            )
        model.backward(loss)


def guide_pass(trainer: Trainer, weights: Weights, feed: Feed, batch_size: int) -> GuidePass:
    """Take the gradient of the mean loss over the whole guide set, in a fixed shuffled order."""
    order = stream(0, "guide order").permutation(len(feed.examples))
    if not trainer.network.has_batch_norm:  # The batch's size then changes only rounding.
        batch_size = max(1, min(batch_size, _MOST_ACTIVATIONS // trainer.network.facts.activations))
    loss_sum = 0.0
    total = 0
    with trainer.loaded([weights], Mode.SCORE) as model:
        for start in range(0, len(order), batch_size):
            loss, count = feed.mean_loss(model.forward, StepRows.of_one_client(order[start : start + batch_size]))
            model.backward(loss * (count / len(order)))
            loss_sum += loss.item() * count
            total += count
        vector = model.take_gradients()[0].cpu().numpy()
    if total != len(order):  # The mean is over tokens, and not over rows.
        vector = vector * np.float32(len(order) / max(total, 1))
    layout = trainer.network.layout
    gradients = [
        vector[segment].reshape((slot.shape[0], -1) if len(slot.shape) > 1 else -1)
        for slot, segment in zip(layout.parameters, layout.segments)
    ]
    return GuidePass(loss_sum / max(total, 1), gradients, [slot.block for slot in layout.parameters])


def sensitivities(trainer: Trainer, jobs: list[LocalJob], feed: Feed, local: Local) -> np.ndarray:
    """Take Elastic's running mean of |∇ mean(output²)| over one epoch, as jobs × entries."""
    one_epoch = local.model_copy(update={"epochs": 1, "steps": None})
    means = torch.zeros(len(jobs), trainer.network.layout.size, device=feed.device)
    with trainer.loaded([job.start for job in jobs], Mode.SCORE) as models:
        for step in feed.steps([job.rows for job in jobs], [job.rng for job in jobs], one_epoch):
            counts = step.uneven_counts(feed.device)
            squares = models.forward(feed.batch(step).inputs, counts).flatten(2).square().mean(2)
            models.backward(client_means(squares, counts).sum())
            active = len(step.counts)
            means[:active].lerp_(models.take_gradients()[:active].abs_().to(means), 1 - SENSITIVITY_DECAY)
    return means.cpu().numpy()
