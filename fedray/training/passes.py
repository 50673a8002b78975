"""Passes over data that leave the model as it is: predictions, guide gradients and sensitivities."""

from collections.abc import Iterable

import numpy as np
import torch

from fedray.accel.stack import Network
from fedray.base.randomness import stream
from fedray.base.vectors import Weights
from fedray.methods.weighting import GuidePass
from fedray.training.batches import Batch, client_means
from fedray.training.feed import Feed

SENSITIVITY_DECAY = 0.95
_ACTIVATIONS_IN_A_BATCH = {"cpu": 2**20, "cuda": 2**26}


def logits(network: Network, weights: Weights, feed: Feed, rows: np.ndarray) -> np.ndarray:
    size = min(max(_ACTIVATIONS_IN_A_BATCH[network.device.type] // network.layout.activations, 8), 1024)
    with network.stack([weights], "predict") as stack, torch.no_grad():
        parts = (rows[start : start + size, None] for start in range(0, len(rows), size))
        return torch.cat([stack.forward(feed.images(part))[:, 0] for part in parts]).cpu().numpy()


def guide_pass(network: Network, weights: Weights, feed: Feed, batch_size: int) -> GuidePass:
    """The gradient of the mean loss over the whole guide set, in a fixed shuffled order."""
    order, slots = stream(0, "guide order").permutation(len(feed.split)), network.layout.parameters
    with network.stack([weights], "score") as stack:
        totals, mean_loss = [torch.zeros_like(tensor) for tensor in stack.parameters[: len(slots)]], 0.0
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size, None]
            loss = feed.losses(stack.forward(feed.images(rows)), feed.labels(rows)).sum() / len(order)
            for total, gradient in zip(totals, stack.backward(loss)):
                gradient.add_to(total)
            mean_loss += loss.item()
    shaped = [total.view((slot.shape[0], -1) if len(slot.shape) > 1 else -1) for total, slot in zip(totals, slots)]
    return GuidePass(mean_loss, [tensor.cpu().numpy() for tensor in shaped], [slot.block for slot in slots])


def sensitivities(network: Network, models: list[Weights], feed: Feed, batches: Iterable[Batch]) -> np.ndarray:
    """Elastic's running mean of |∇ mean(output²)|, as clients × entries."""
    with network.stack(models, "score") as stack:
        means = [torch.zeros_like(tensor) for tensor in stack.parameters]
        for batch in batches:
            counts = batch.uneven_counts(network.device)
            squares = stack.forward(feed.images(batch.rows), counts).square().mean(2)
            for mean, gradient in zip(means, stack.backward(client_means(squares, counts).sum())):
                active = mean[: len(batch.counts)]
                active.lerp_(gradient.value(active).abs(), 1 - SENSITIVITY_DECAY)
    return torch.cat(means, dim=1).cpu().numpy()
