"""A worker answers the server's requests for any of a run's clients. It is all that one client actor holds.

This is the only file that imports the accelerator, and the one place that falls back from it to the plain trainer.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedray.accel.choice import Demands, load_kernels, with_fastest_form
from fedray.accel.trainer import StackedTrainer
from fedray.accel.unsupported import Unsupported
from fedray.base.determinism import pinned, seeded
from fedray.base.errors import contained
from fedray.base.randomness import stream
from fedray.base.vectors import Vector, Weights
from fedray.client.job import Caller, Job, JobRunner
from fedray.data.dataset import SPLITS
from fedray.data.split import Split
from fedray.data.store import Store
from fedray.federation.experiment import Experiment, Setup
from fedray.federation.messages import (
    Evaluate,
    Export,
    Inspect,
    Inspection,
    JobRequest,
    Measurement,
    Request,
    Train,
    TrainReply,
)
from fedray.federation.stacks import reduce_tree
from fedray.models import export
from fedray.training import inspection, passes
from fedray.training.facts import ModelFacts
from fedray.training.feed import Feed, OwnersCounts
from fedray.training.inspection import BuiltModel
from fedray.training.network import Mode
from fedray.training.plain import PlainTrainer


def start_early(device: str) -> None:
    """Numba takes a second to load, which would otherwise come after another actor's trial and not beside it."""
    with pinned(1):
        load_kernels(torch.device(device))


class Trainers:
    """These are kept from run to run while the model's facts stay the same, and so are their recorded steps."""

    def __init__(self, model: BuiltModel, experiment: Experiment) -> None:
        facts = experiment.model
        self.network = model.network(facts, experiment.settings.runtime.mixed)
        self.plain = PlainTrainer(self.network)
        self.accelerated = StackedTrainer(self.network, facts.acceleration) if facts.acceleration else None

    def serve(self, experiment: Experiment) -> bool:
        return (self.network.facts, self.network.mixed) == (experiment.model, experiment.settings.runtime.mixed)

    @property
    def steps_taken(self) -> int:
        return self.plain.steps_taken + (self.accelerated.steps_taken if self.accelerated else 0)


@dataclass(frozen=True)
class _Inspected:
    key: tuple
    examples: Split
    inspection: Inspection

    def serves(self, key: tuple, examples: Split) -> bool:
        same_rows = examples.array is self.examples.array and examples.rows is self.examples.rows
        return key == self.key and same_rows and np.array_equal(examples.labels, self.examples.labels)


class Worker:
    """Everything here can be rebuilt from what the driver shared, so an actor may die at any moment."""

    def __init__(self, device: str, setup: Setup, store: Store, last: "Worker | None" = None) -> None:
        """A worker serves one run, and takes over what it can from the worker of the last."""
        self.device = torch.device(device)
        self.setup = setup
        self.store = store
        arrays = {id(store.examples(split).array) for split in SPLITS}
        self.resident: dict[int, Any] = {
            key: kept for key, kept in (last.resident if last else {}).items() if key in arrays
        }
        """Each array of the store is kept here with its form on the device, under its identity."""
        self.feeds: dict[str, Feed] = {}
        if last and last.model.recipe == setup.recipe:
            self.model: BuiltModel = last.model
            self.trainers: Trainers | None = last.trainers
            self.inspected: _Inspected | None = last.inspected
            self.strictly_deterministic: bool = last.strictly_deterministic
        else:
            with contained(), pinned(setup.settings.runtime.threads):
                self.model = BuiltModel.of(setup.recipe, self.device)
            self.trainers = None
            self.inspected = None
            self.strictly_deterministic = True
        if self.trainers and isinstance(setup, Experiment) and not self.trainers.serve(setup):
            self.trainers = None
        if self.trainers and self.trainers.accelerated:
            self.trainers.accelerated.begin_run()

    @property
    def progress(self) -> int:
        """This changes with every batch, which shows that the process has not hung."""
        return self.trainers.steps_taken if self.trainers else -1

    def handle(self, request: Request, downloads: tuple, caller: Caller) -> Any:
        with contained(), pinned(self.setup.settings.runtime.threads, self.device, self.strictly_deterministic):
            try:
                return self._answer(request, downloads, caller)
            except RuntimeError as error:
                if not self.strictly_deterministic or "does not have a deterministic implementation" not in str(error):
                    raise
        self.strictly_deterministic = False
        return self.handle(request, downloads, caller)

    def _answer(self, request: Request, downloads: tuple, caller: Caller) -> Any:
        match request:
            case Inspect():
                return self._inspect(request)
            case Train():
                return self._train(request, caller, *downloads)
            case Evaluate():
                return self._evaluate(request, *downloads)
            case Export():
                return self._export(request, *downloads)

    def _inspect(self, request: Inspect) -> Inspection:
        """The model is looked at afresh on a resume too, since its code may have changed."""
        settings = self.setup.settings
        demands = Demands(
            batch_size=min(settings.local.batch_size, int(self.setup.roster.sizes.max())),
            mixed=settings.runtime.mixed,
            replay=settings.runtime.replay,
            weight_decay=settings.local.weight_decay > 0,
            own_methods=settings.has_own_methods,
            keeps_layout=request.stored_layout is not None,
        )
        # Runs that agree in all this get the same answer, as the trials of a study often do.
        key = (
            request,
            demands,
            settings.runtime.accelerate,
            settings.runtime.threads,
            self.setup.task,
            self.setup.transform,
        )
        examples = self.store.examples("train")
        if self.inspected and self.inspected.serves(key, examples):
            return self.inspected.inspection
        self.trainers = None
        facts = inspection.inspect(self.model, request.stored_layout, request.stored_outputs)
        if self.setup.transform or self.setup.task.has_own_loss:
            self._rehearse(facts)
        if reason := self._reason_to_train_plainly():
            facts = replace(facts, reason=reason)
        else:
            facts = with_fastest_form(self.model, facts, self._feed("train"), demands)
        found = Inspection(facts, self.model.network(facts).first_weights())
        self.inspected = _Inspected(key, examples, found)
        return found

    def _rehearse(self, facts: ModelFacts) -> None:
        network = self.model.network(facts)
        with seeded(stream(0, "rehearsal"), self.device):
            rows = self.store.rows(int(self.setup.roster.sizes.argmax()))
            passes.rehearse(
                PlainTrainer(network), network.first_weights(), self._feed("train"), rows, self.setup.settings.local
            )
        network.state.outside.restore()

    def _reason_to_train_plainly(self) -> str:
        recipe = self.setup.recipe
        if not self.setup.settings.runtime.accelerate:
            return "runtime.accelerate is false"
        if recipe.inputs == "text" or recipe.task == "segmentation":
            return f"the accelerator has no form for {'text' if recipe.inputs == 'text' else 'segmentation'}"
        return "the loss is your own" if self.setup.task.has_own_loss else ""

    def _train(
        self, request: Train, caller: Caller, models: Weights | list[Weights], memory: Vector | None
    ) -> TrainReply:
        experiment = self._experiment
        trainers = self._trainers()
        starts = models if isinstance(models, list) else [models]
        join = functools.partial(TrainReply.join, aggregator=experiment.aggregator)

        def plainly(jobs: list[Job]) -> TrainReply:
            runner = JobRunner(experiment, trainers.plain, self._feed, caller)
            return functools.reduce(join, (runner.run([job], request.aggregated) for job in jobs), TrainReply())

        def train_stack(requests: list[JobRequest]) -> TrainReply:
            jobs = [Job.of(one, experiment, starts[one.model], self.store.rows(one.client), memory) for one in requests]
            if trainers.accelerated is None:
                return plainly(jobs)
            try:
                reply = JobRunner(experiment, trainers.accelerated, self._feed, caller).run(jobs, request.aggregated)
            except Unsupported as refusal:
                return replace(plainly(jobs), fallbacks={refusal.reason})
            # Padding, or a neighbour in a grouped convolution, can make NaN where the client alone would have none.
            rejected = {number for number, result in reply.results.items() if result.rejected}
            return join(reply, plainly([job for job in jobs if job.request.job in rejected]))

        return reduce_tree(request.stacks, train_stack, join)

    def _evaluate(self, request: Evaluate, weights: Weights) -> Measurement:
        task = self.setup.task
        feed = self._feed(request.split)
        rows = np.array(request.rows)
        outputs = self._outputs(weights, feed, rows)
        targets = feed.examples.targets[rows]
        sites = {}
        if request.in_full and feed.examples.sites is not None:
            for site in np.unique(feed.examples.sites[rows]):
                own = feed.examples.sites[rows] == site
                sites[str(site)] = (int(own.sum()), task.measure(outputs[own], targets[own]))
        return Measurement(
            task.is_finite(outputs), task.measure(outputs, targets), sites, [outputs] if request.in_full else []
        )

    def _outputs(self, weights: Weights, feed: Feed, rows: np.ndarray) -> np.ndarray:
        trainers = self._trainers()
        seed = (self.setup.settings.seed, "evaluation", int(rows[0]))
        if trainers.accelerated:
            try:
                with seeded(stream(*seed), self.device):
                    return passes.observe(trainers.accelerated, weights, feed, rows)
            except Unsupported:
                pass
        with seeded(stream(*seed), self.device):
            return passes.observe(trainers.plain, weights, feed, rows)

    def _export(self, request: Export, weights: Weights) -> dict[str, bytes]:
        module = self.model.module
        with self._trainers().network.in_mode(Mode.TRAIN, weights):
            files = {request.name: export.state_file(module, self.setup.recipe)}
            return files | export.adapter_folder(module, self.setup.recipe) if request.with_adapters else files

    @property
    def _experiment(self) -> Experiment:
        assert isinstance(self.setup, Experiment), "Only `Inspect` comes before the model's facts are known."
        return self.setup

    def _trainers(self) -> Trainers:
        if self.trainers is None:
            self.trainers = Trainers(self.model, self._experiment)
        return self.trainers

    def _feed(self, split: str) -> Feed:
        if split not in self.feeds:
            examples = self.store.examples(split)
            if id(examples.array) not in self.resident:
                self.resident[id(examples.array)] = (examples.array, examples.on_device(self.device))
            _, values = self.resident[id(examples.array)]
            transform = self.setup.transform if split == "train" else None
            preprocessing = self.model.preprocessing
            counts = self._class_counts(split) if self.setup.task.reads_class_counts else None
            self.feeds[split] = Feed(self.setup.task, examples, values, preprocessing, self.device, transform, counts)
        return self.feeds[split]

    def _class_counts(self, split: str) -> OwnersCounts:
        """The guide set counts as one client."""
        examples = self.store.examples(split)
        roster = self.setup.roster
        clients = range(len(roster.sizes))
        rows = [self.store.rows(client) for client in clients] if split == "train" else [np.arange(len(examples))]
        return OwnersCounts(examples, rows, len(roster.classes))
