"""An aggregator turns the accepted updates of one server step into one update."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from fedray.base.errors import InputError, TrainingFailed
from fedray.base.layout import Layout
from fedray.base.parts import Need, Part
from fedray.base.vectors import Vector, Weights, change_between, entrywise, equal_entries, finite
from fedray.methods.updates import Updates


@dataclass(frozen=True)
class Score:
    """This is what the weighting made of one update, before the scores of a step are normalised."""

    job: int
    values: list[float]
    """The model's score comes first, followed by each tensor's if they have their own."""
    size: int
    steps: float
    client: int = -1
    """Format 1 did not record it."""


@dataclass(frozen=True)
class Update:
    """This is one client's upload, decoded and scored."""

    score: Score
    vectors: dict[str, Vector]
    """These are aggregated: `delta`, `buffers`, Elastic's `sensitivity`, and adaptive clipping's `unclipped`."""
    scale: float = 1.0
    """The algorithm puts this factor on `delta`."""
    memory_change: Vector | None = None
    memory_share: float = 1.0
    """This part of that change goes into the server's memory."""


@dataclass
class Partial:
    """Some of a step's updates are held as sums, or as a list. It can be made on any actor, and be checkpointed."""

    scores: list[Score] = field(default_factory=list)
    sums: dict[str, Vector] = field(default_factory=dict)
    common_buffers: Vector | None = None
    """An entry has the value on which all the updates' buffers agree, or else NaN."""
    updates: list[Update] = field(default_factory=list)


@dataclass(frozen=True)
class Terms:
    """These stay the same all through a run, and are known to every actor."""

    layout: Layout
    size_share: float
    """This share of size weights is mixed into the normalised scores."""


@dataclass(frozen=True)
class Step:
    """This is what the server knows as it steps."""

    model: Weights
    downloads: dict[int, Weights]
    """Each job whose update the server itself added started from this model."""
    discounts: dict[int, float]
    """Each job's update counts for this much, given its staleness."""
    recent_scores: list[Score]
    """An aggregator may keep scores here from one step to the next."""
    aggregator_state: dict[str, Vector] = field(default_factory=dict)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    reference: Vector | None = None
    """This is the server's own update, if the aggregator `trains_on_guide`."""


@dataclass(frozen=True)
class Aggregate:
    weights: dict[int, float]
    """Each job has this share of the step, with its discount."""
    vectors: dict[str, Vector]
    """These have the names of `Update.vectors`. There are none if the model is to stay as it is."""
    steps: Vector
    """This is the weighted mean of the jobs' local steps: one number, or one for each entry."""
    memory_change: Vector | None = None


class Combination(NamedTuple):
    vector: Vector
    weights: np.ndarray
    """Each update has about this share in it."""


class Aggregator(Part):
    """By default a step's updates are kept in a list, and `combine` sees them together."""

    keeps_updates: ClassVar[bool] = True
    trains_on_guide: ClassVar[bool] = False
    """Whether it is given an update of the server's own, from the guide set."""

    def combine(self, updates: Updates) -> Vector:
        """Give one vector for the rows of `updates.deltas`. It is called again for the buffers' changes, if any."""
        return updates.weighted_sum(updates.weights)

    def combination(self, updates: Updates, reference: Vector | None) -> Combination:
        """The shares in a user's vector are those of the weighted sum that comes closest to it."""
        vector = np.asarray(self.combine(updates), np.float32)
        if vector.shape != updates.vectors[0].shape:
            raise InputError(
                f"aggregator: {self.kind} gave a shape of {vector.shape}, and must give {updates.vectors[0].shape}: "
                "one value for each column of updates.deltas."
            )
        if not finite(vector):
            return Combination(vector, updates.weights)
        products = updates.with_row(vector).products()
        lengths = np.sqrt(np.diag(products)[:-1]) + 1e-30
        cosines = products[:-1, :-1] / lengths / lengths[:, None]
        # Where the updates are not independent, the shares stay as near the weighting's as they can.
        unexplained = products[-1, :-1] - products[:-1, :-1] @ updates.weights
        shares = (updates.weights + np.linalg.lstsq(cosines, unexplained / lengths, 1e-10)[0] / lengths).clip(min=0)
        return Combination(vector, shares / max(1, shares.sum()))

    def check(self, count: int) -> None:
        """Refuse a run whose steps, of up to so many updates, are too small for the rule."""

    def add(self, partial: Partial, update: Update, discount: float, terms: Terms) -> None:
        partial.scores.append(update.score)
        partial.updates.append(update)

    def merge(self, partial: Partial, other: Partial) -> None:
        """Take `other` into `partial`. It must not be used again."""
        partial.scores += other.scores
        partial.updates += other.updates

    def finish(self, partial: Partial, step: Step, terms: Terms) -> Aggregate:
        """The partial has at least one update."""
        listed = sorted(partial.updates, key=lambda update: update.score.job)
        deltas = together(listed, terms, step.rng, step.aggregator_state)
        jobs = [update.score.job for update in listed]
        discounts = np.array([step.discounts[job] for job in jobs])
        factors = discounts * [update.scale for update in listed]
        delta, shares = self.combination(
            deltas if (factors == 1).all() else deltas.mixed(np.diag(factors)), step.reference
        )
        vectors = {"delta": delta}
        for name in sorted(listed[0].vectors.keys() - {"delta"}):
            before = step.model.buffers if name == "buffers" else np.zeros_like(delta)
            changes = [change_between(before, update.vectors[name]) for update in listed]
            vectors[name] = before
            if any(change.any() for change in changes):
                vectors[name] = before + self.combination(replace(deltas, vectors=changes, name=name), None).vector
        steps = np.average([update.score.steps for update in listed], weights=shares if shares.any() else None)
        return Aggregate(dict(zip(jobs, (shares * discounts).tolist())), vectors, np.array(steps, np.float32))

    def needs(self) -> set[Need]:
        return {Need.SINGLE_UPDATES, Need.SERVER_STEP, Need.MORE_THAN_A_SUM}

    def forbids(self) -> dict[Need, str]:
        return {Need.MEMORY: f"that would let updates past aggregator {self.kind}. Use fedprox, or aggregator=mean."}


class WeightedMean(Aggregator):
    """Average the updates by their weights."""

    # Updates are summed by their raw scores, and the scores are normalised last, so a sum can be made anywhere.
    kind: str = "mean"
    keeps_updates = False

    def needs(self) -> set[Need]:
        return set()

    def forbids(self) -> dict[Need, str]:
        return {}

    def add(self, partial: Partial, update: Update, discount: float, terms: Terms) -> None:
        partial.scores.append(update.score)
        _keep_common(partial, update.vectors["buffers"])
        for name, vector in update.vectors.items():
            scale = update.scale * discount if name == "delta" else 1.0
            _add_scaled(partial, name, vector, _factor(name, scale * np.array(update.score.values), terms.layout))
            if terms.size_share:
                _add_scaled(partial, f"{name} by size", vector, scale * update.score.size)
        if update.memory_change is not None:
            _add_scaled(partial, "memory", update.memory_change, update.memory_share)

    def of_stack(self, scores: list[Score], weighted_deltas: Vector, others: dict[str, np.ndarray]) -> Partial:
        """Make the partial of a stack whose deltas were summed on its device. The others are clients × entries."""
        factors = np.array([score.values[0] for score in scores], np.float32)
        sums = {name: np.einsum("c,ce", factors, rows) for name, rows in others.items()}
        buffers = others["buffers"]
        common = np.where(equal_entries(buffers, buffers[0]).all(axis=0), buffers[0], np.nan)
        return Partial(scores, {**sums, "delta": weighted_deltas}, common)

    def merge(self, partial: Partial, other: Partial) -> None:
        partial.scores += other.scores
        if other.common_buffers is not None:
            _keep_common(partial, other.common_buffers)
        for name, vector in other.sums.items():
            _accumulate(partial, name, vector)

    def finish(self, partial: Partial, step: Step, terms: Terms) -> Aggregate:
        weights = normalised(partial.scores, terms.size_share)
        vectors = {}
        if weights[:, 0].any():
            names = partial.sums.keys() & {"delta", "buffers", "sensitivity"}
            vectors = {name: self._mean(partial, name, terms) for name in names}
            # A mean of equal values must be that very value, however it rounds and even if it is infinite.
            common = partial.common_buffers
            assert common is not None
            vectors["buffers"] = np.where(np.isnan(common), vectors["buffers"], common)
        local_steps = np.array([[score.steps] for score in partial.scores])
        jobs = [score.job for score in partial.scores]
        return Aggregate(
            weights={job: float(weight) * step.discounts[job] for job, weight in zip(jobs, weights[:, 0])},
            vectors=vectors,
            steps=terms.layout.spread((weights * local_steps).sum(axis=0)),
            memory_change=partial.sums.get("memory"),
        )

    def _mean(self, partial: Partial, name: str, terms: Terms) -> Vector:
        totals = np.sum([score.values for score in partial.scores], axis=0)
        if not all(total == 0 or 1e-25 < total < 1e25 for total in totals):
            raise TrainingFailed(
                f"A step's raw scores sum to {totals[0]:.1e}, too far from 1 for float32. Keep a weighting's scores "
                "between 1e-25 and 1e25; under fedvg, lower local.lr."
            )
        mean = partial.sums[name] * _factor(name, (1 - terms.size_share) * _inverse(totals), terms.layout)
        if terms.size_share:
            mean += partial.sums[f"{name} by size"] * (terms.size_share / sum(score.size for score in partial.scores))
        return mean


class Mixing(Aggregator):
    """Move toward one client's model, further if it scores well among recent arrivals. FedAsync brings this one."""

    rate: float
    window: int
    """An arrival's score is compared with this many recent ones, its own included."""

    def finish(self, partial: Partial, step: Step, terms: Terms) -> Aggregate:
        [update] = partial.updates
        job = update.score.job
        recent = step.recent_scores
        recent[:] = [*recent, update.score][-self.window :]
        relative = normalised(recent, terms.size_share, first=-1)[0] * len(recent)
        rates = np.minimum(1, self.rate * step.discounts[job] * relative)
        model_rate = float(rates[0])

        trained = update.vectors["delta"] if update.scale == 1 else np.float32(update.scale) * update.vectors["delta"]
        delta = step.downloads[job].parameters + trained
        delta -= step.model.parameters
        delta *= terms.layout.spread(rates)
        ours = step.model.buffers
        theirs = update.vectors["buffers"]
        buffers = np.where(ours == theirs, ours, (1 - model_rate) * ours + model_rate * theirs)
        vectors = {**update.vectors, "delta": delta, "buffers": buffers}
        return Aggregate({job: model_rate}, vectors, np.array(update.score.steps, np.float32))


def together(listed: list[Update], terms: Terms, rng: np.random.Generator, state: dict[str, Vector]) -> Updates:
    """Give some updates' changes of the parameters, as the rows of one matrix."""
    scores = [update.score for update in listed]
    return Updates(
        vectors=[update.vectors["delta"] for update in listed],
        clients=np.array([score.client for score in scores]),
        sizes=np.array([score.size for score in scores]),
        weights=normalised(scores, terms.size_share)[:, 0],
        layout=terms.layout,
        rng=rng,
        state=state,
    )


def normalised(scores: list[Score], size_share: float, first: int = 0) -> np.ndarray:
    """Give a row of weights for each score from the `first` on, with the columns of `Score.values`."""
    values = np.reshape([value for score in scores for value in score.values], (len(scores), -1))
    by_score = (1 - size_share) * values[first:] * _inverse(values.sum(axis=0))
    sizes = [score.size for score in scores]
    return by_score + size_share * np.array(sizes[first:])[:, None] / sum(sizes)


def _keep_common(partial: Partial, buffers: Vector) -> None:
    held = partial.common_buffers
    partial.common_buffers = buffers.copy() if held is None else np.where(held == buffers, held, np.nan)


def _add_scaled(partial: Partial, name: str, vector: Vector, factor: Vector | float) -> None:
    held = partial.sums.get(name)
    factor = np.asarray(factor, np.float32)
    if held is None or not held.flags.writeable:
        _accumulate(partial, name, vector * factor)
    else:
        entrywise(lambda values, times, total: np.add(total, values * times, total), vector, factor, out=held)


def _accumulate(partial: Partial, name: str, vector: Vector) -> None:
    """The partial takes the vector over. A vector from another process is read-only."""
    held = partial.sums.get(name)
    partial.sums[name] = vector if held is None else np.add(held, vector, out=held if held.flags.writeable else None)


def _factor(name: str, values: np.ndarray, layout: Layout) -> Vector:
    """Buffers always take the whole model's weight."""
    return layout.spread(values[:1] if name == "buffers" else values)


def _inverse(totals: np.ndarray) -> np.ndarray:
    return np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
