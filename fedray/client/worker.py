"""A worker answers the server's requests for any of a run's clients. It is all that one client actor holds.

This is the only file that imports the accelerator, and the one place that falls back from it to the plain trainer.
"""

import contextlib
import functools
from collections.abc import Callable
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
from fedray.base.statelessness import Statelessness
from fedray.base.vectors import Vector, Weights
from fedray.client import scoring
from fedray.client.job import Caller, Job, JobRunner
from fedray.client.personal import FurtherTraining, own_model
from fedray.data.dataset import SPLITS
from fedray.data.own_rows import NOBODY, grouped
from fedray.data.split import Split
from fedray.data.store import Store
from fedray.federation.experiment import Experiment, Setup
from fedray.federation.messages import (
    Evaluate,
    EvaluateClients,
    Exchange,
    Export,
    ExportClients,
    Inspect,
    Inspection,
    JobRequest,
    Measurement,
    Request,
    Train,
    TrainOnGuide,
    TrainReply,
)
from fedray.federation.stacks import reduce_tree
from fedray.methods.privacy import SampleLevel
from fedray.methods.secure.participant import Participant
from fedray.models import export
from fedray.training import inspection, passes
from fedray.training.facts import ModelFacts
from fedray.training.feed import Feed, OwnersCounts
from fedray.training.inspection import BuiltModel
from fedray.training.network import Mode
from fedray.training.personal import FedRep, FineTune
from fedray.training.plain import PlainTrainer
from fedray.training.trainer import LocalJob, Trainer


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

    def on_fastest[T](self, work: Callable[[Trainer], T]) -> T:
        if self.accelerated:
            with contextlib.suppress(Unsupported):
                return work(self.accelerated)
        return work(self.plain)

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
        self.statelessness = Statelessness(setup.settings.parts())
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
                reply = self._train(request, caller, *downloads)
                self.statelessness.check()
                return reply
            case TrainOnGuide():
                return self._train_on_guide(request, *downloads)
            case Exchange():
                secret = self.setup.secret
                return {
                    client: Participant(secret, request.session, client).answer(message)
                    for client, message in request.messages.items()
                }
            case Evaluate():
                return self._evaluate(request, *downloads)
            case EvaluateClients():
                return self._evaluate_clients(request, *downloads)
            case Export():
                return self._export(request, *downloads)
            case ExportClients():
                return self._export_clients(request, *downloads)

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
            self._reason_to_train_plainly(),
            settings.partition.shift,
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
        settings = self.setup.settings
        if not settings.runtime.accelerate:
            return "runtime.accelerate is false"
        plain_only = {
            "the algorithm is given each local step": settings.algorithm.has_local_hooks,
            "the accelerator has no form for local.sam": settings.local.sam,
            "fedrep freezes parts of the model in turn": isinstance(settings.personal, FedRep),
            "DP-SGD clips each example's gradient": isinstance(settings.privacy, SampleLevel),
            "exact LoRA moves the base": recipe.moves_base,
        }
        if reasons := [reason for reason, applies in plain_only.items() if applies]:
            return reasons[0]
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
            runner = JobRunner(experiment, trainers.plain, self._feed, caller, request)
            return functools.reduce(join, (runner.run([job]) for job in jobs), TrainReply())

        def train_stack(requests: list[JobRequest]) -> TrainReply:
            jobs = [Job.of(one, experiment, starts[one.model], self.store.rows(one.client), memory) for one in requests]
            if trainers.accelerated is None:
                return plainly(jobs)
            try:
                reply = JobRunner(experiment, trainers.accelerated, self._feed, caller, request).run(jobs)
            except Unsupported as refusal:
                return replace(plainly(jobs), fallbacks={refusal.reason})
            # Padding, or a neighbour in a grouped convolution, can make NaN where the client alone would have none.
            rejected = {number for number, result in reply.results.items() if result.rejected}
            return join(reply, plainly([job for job in jobs if job.request.job in rejected]))

        return reduce_tree(request.stacks, train_stack, join)

    def _train_on_guide(self, request: TrainOnGuide, weights: Weights) -> Vector:
        settings = self.setup.settings
        feed = self._feed("guide")
        lr = settings.local.rate(request.round, settings.rounds)

        def train(trainer: Trainer) -> Vector:
            job = LocalJob(weights, np.arange(len(feed.examples)), stream(settings.seed, "guide job", request.version))
            with seeded(job.rng, self.device):
                return trainer.train([job], feed, settings.local, lr, lambda: True).changes()[0]

        return self._experiment.local.parameters.replaced(self._trainers().on_fastest(train), 0)

    def _evaluate(self, request: Evaluate, weights: Weights) -> Measurement:
        rows = np.array(request.rows)
        return self._measured(request, rows, self._outputs(weights, request.split, rows))

    def _evaluate_clients(self, request: EvaluateClients, weights: Weights) -> Measurement:
        """The clients that use the global model as it is go through it together."""
        owners = self.store.owners(request.split)
        rows = np.flatnonzero(np.isin(owners, list(request.clients)))
        by_model = []
        shared = []
        for client, places in grouped(owners[rows]).items():
            model = self._model_of(client, request.clients[client], weights)
            if model is weights:
                shared.append(rows[places])
            else:
                by_model.append((rows[places], self._outputs(model, request.split, rows[places])))
        if shared:
            together = np.concatenate(shared)
            by_model.append((together, self._outputs(weights, request.split, together)))
        return self._measured(request, *map(np.concatenate, zip(*by_model)))

    def _measured(self, request: Evaluate | EvaluateClients, rows: np.ndarray, outputs: np.ndarray) -> Measurement:
        split = request.split
        owners = self.store.owners(split)[rows]
        return scoring.measurement(
            self.setup, split, self._feed(split).examples, rows, owners, outputs, request.in_full
        )

    def _outputs(self, weights: Weights, split: str, rows: np.ndarray) -> np.ndarray:
        def observe(trainer: Trainer) -> np.ndarray:
            with seeded(stream(self.setup.settings.seed, "evaluation", int(rows[0])), self.device):
                return passes.observe(trainer, weights, self._feed(split), rows)

        return self._trainers().on_fastest(observe)

    def _model_of(self, client: int, personal: Vector | None, weights: Weights) -> Weights:
        """Give the model that a client would use."""
        method = self.setup.settings.personal
        if client == NOBODY or not isinstance(method, FineTune):
            return own_model(self._experiment, weights, personal)

        def fine_tune(trainer: Trainer) -> Weights:
            further = FurtherTraining(self._experiment, trainer, self._feed("train"), lambda: True)
            return further.fine_tuned(method, weights, client, self.store.rows(client))

        return self._trainers().on_fastest(fine_tune)

    def _export_clients(self, request: ExportClients, weights: Weights) -> dict[int, np.ndarray]:
        def state_of(model: Weights) -> dict[str, torch.Tensor]:
            with self._trainers().network.in_mode(Mode.TRAIN, model):
                return export.state_of(self.model.module, self.setup.recipe)

        common = state_of(weights)
        models = ((client, self._model_of(client, personal, weights)) for client, personal in request.clients.items())
        contents = {
            client: export.difference_file(state_of(own), common) for client, own in models if own is not weights
        }
        # Unlike bytes, an array reaches the server without being copied again.
        return {client: np.frombuffer(content, np.uint8) for client, content in contents.items() if content}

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
            task = self.setup.task
            counts = None
            if task.reads_class_counts:  # The guide set counts as one client.
                counts = OwnersCounts(examples, self.store.owners(split), len(self.setup.roster.classes))
            looks = (self.store.scanning(split), self.store.patched(split))
            self.feeds[split] = Feed(task, examples, values, preprocessing, self.device, transform, counts, *looks)
        return self.feeds[split]
