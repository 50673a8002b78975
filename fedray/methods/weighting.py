"""A weighting scores each update, and the scores decide its share of a server step."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt

from fedray.base.layout import Layout
from fedray.base.parts import Choice, Need, Part, Probability, Share
from fedray.base.vectors import Vector


@dataclass(frozen=True)
class GuidePass:
    """How a client's model does on the guide set."""

    loss: float
    gradients: list[np.ndarray]
    """The gradient of the mean loss for each trainable tensor, as a vector or an out × rest matrix."""
    blocks: list[str]
    """The top-level stage or transformer block that each tensor belongs to."""


@dataclass(frozen=True)
class Candidate:
    """One decoded update, waiting for its score."""

    client: int
    size: int
    train_loss: float
    """Under sample-level privacy it is NaN, since the client does not report it."""
    delta: Vector
    layout: Layout
    """`layout.named(delta)` gives the update's tensors by name."""
    run_guide: Callable[[], GuidePass]

    @cached_property
    def guide(self) -> GuidePass:
        """Computed when first read, on the model as the server rebuilds it."""
        return self.run_guide()


class Weighting(Part):
    @abstractmethod
    def score(self, update: Candidate) -> float | np.ndarray:
        """A raw score of 0 or more. Or an array: the model's score, then one for each trainable tensor."""

    @property
    def size_share(self) -> float:
        """The share of size weights that is mixed into the normalised scores."""
        return 0.0

    def population_shares(self, sizes: np.ndarray) -> np.ndarray:
        """Each client's part in the mean of client memories."""
        return np.full(len(sizes), 1 / len(sizes))

    def needs(self) -> set[Need]:
        return {Need.SINGLE_UPDATES, Need.SHARED_MODEL, Need.WEIGHTS, Need.READS_UPDATES}


class KnownAhead(Weighting):
    """The score follows from the client's size alone, so updates can be summed where they were trained."""

    @abstractmethod
    def score_of_size(self, size: int) -> float: ...

    def score(self, update: Candidate) -> float:
        return self.score_of_size(update.size)


class Size(KnownAhead):
    """Weigh by the number of training samples (McMahan et al., 2017)."""

    kind: str = "size"

    def score_of_size(self, size: int) -> float:
        return size

    def population_shares(self, sizes: np.ndarray) -> np.ndarray:
        return sizes / sizes.sum()

    def needs(self) -> set[Need]:
        return {Need.WEIGHTS}


class Uniform(KnownAhead):
    """Weigh all updates alike. The default under fedasync, fedbuff, robust rules and client-level privacy."""

    kind: str = "uniform"

    def score_of_size(self, size: int) -> float:
        return 1.0

    def needs(self) -> set[Need]:
        return {Need.SHARED_MODEL}


class Guided(Weighting):
    """A weighting with settings for the guide set, which is otherwise the guide half of the validation split."""

    data: str | None = Field(None, description="An outside guide set: any source that `data.name` takes.")
    label_map: dict[str, str | None] = Field({}, description="Outside class → own class, or null to leave it out.")
    max_samples: PositiveInt | None = Field(None, description="Keep at most this many guide images.")
    imbalance: Share = Field(1.0, description="Thin class j of the guide set to this share to the power j.")
    shift: Probability = Field(0.0, description="Blur and recolour the guide set, as another lab's would differ.")
    batch_size: int = Field(256, ge=2, description="Guide images in a batch; BatchNorm uses each batch's statistics.")

    def needs(self) -> set[Need]:
        return super().needs() | ({Need.GUIDE_SET} if self.data is None else set())


class FedVG(Guided):
    """Favour models whose validation gradient is small (Devkota et al., 2026)."""

    kind: str = "fedvg"
    norm: Literal["l1", "l2", "spectral"] = Field("l1", description="The norm of each tensor's gradient.")
    granularity: Literal["model", "block", "layer"] = Field("model", description="What gets weights of its own.")
    blend: Probability = Field(0.0, description="The share of size weights mixed in; the paper's FedAvg+FedVG is 0.5.")

    @property
    def size_share(self) -> float:
        return self.blend

    def score(self, update: Candidate) -> np.ndarray:
        norms = np.array([self._norm(gradient) for gradient in update.guide.gradients])
        means = [norms.mean()]
        if self.granularity == "layer":
            means += list(norms)
        elif self.granularity == "block":
            blocks = np.array(update.guide.blocks)
            means += [norms[blocks == block].mean() for block in blocks]
        return 1 / (np.array(means) + 1e-8)

    def _norm(self, gradient: np.ndarray) -> float:
        if self.norm == "l1":
            return float(np.abs(gradient).sum())
        if self.norm == "l2" or gradient.ndim == 1 or not np.isfinite(gradient).all():
            return float(np.sqrt(np.square(gradient, dtype=np.float64).sum()))
        # The Gram matrix of the shorter side has the squared singular values, at a fraction of an SVD's cost.
        wide = (gradient if len(gradient) <= gradient.shape[1] else gradient.T).astype(np.float64)
        return float(np.sqrt(np.linalg.eigvalsh(wide @ wide.T)[-1]))


WEIGHTINGS = Choice(Weighting, (Size, Uniform, FedVG))
