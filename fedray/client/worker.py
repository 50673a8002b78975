"""What one client actor holds: the data, the model, and the run that it is working for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedray.accel import kernels
from fedray.accel.kernels import convolution
from fedray.accel.stack import Network, named_tensors
from fedray.accel.trial import check_layout, probe
from fedray.base.determinism import pinned, seeded
from fedray.base.errors import contained
from fedray.base.layout import Layout
from fedray.base.randomness import stream
from fedray.base.vectors import Vector, Weights
from fedray.client.jobs import Clients
from fedray.data.dataset import Dataset
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Blueprint, Reply
from fedray.federation.stacks import fold
from fedray.models import building, export, lora
from fedray.models.packing import pack
from fedray.models.recipe import Recipe
from fedray.training import passes
from fedray.training.feed import Feed, resident


class Host:
    """Everything here can be rebuilt from what the driver shared, so an actor may die at any moment."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.wanted: Callable[[], bool] = lambda: True
        self.empty: Callable[..., Vector] = np.empty
        self.dataset: Dataset | None = None
        self.recipe: Recipe | None = None
        self.clients: Clients | None = None

    @property
    def progress(self) -> int:
        return self.clients.network.passes if self.clients else -1

    def warm_up(self) -> None:
        """Numba takes a second to load, which would otherwise come after another actor's probe and not beside it."""
        with pinned(1):
            if self.device.type == "cpu" and kernels.suit():
                convolution.fold(torch.zeros(1, 1, 1, 1))

    def load(self, experiment: Experiment, dataset: Dataset) -> None:
        """Turn to another run. Data, a model and recorded steps that the last one used too are kept."""
        self.experiment, self.feeds = experiment, dict[str, Feed]()
        if dataset is not self.dataset:
            self.dataset, self.stores = dataset, dict[int, Any]()
        if experiment.recipe != self.recipe:
            self.recipe, self.clients, self.layouts, self.strict = None, None, dict[bool, Layout](), True
            with contained(), pinned(experiment.settings.runtime.threads):
                self.module, self.preprocessing = building.build(experiment.recipe)
                if experiment.recipe.lora:
                    self.module = lora.adapt(self.module, experiment.recipe)
            self.recipe = experiment.recipe

    def call(self, method: str, *args: Any) -> Any:
        with contained(), pinned(self.experiment.settings.runtime.threads, self.device, self.strict):
            try:
                return getattr(self, method)(*args)
            except RuntimeError as error:
                if not self.strict or "does not have a deterministic implementation" not in str(error):
                    raise
        self.strict = False
        return self.call(method, *args)

    def inspect(self) -> Blueprint:
        settings, recipe, layout = self.experiment.settings, self.experiment.recipe, self.experiment.layout
        frozen, module = settings.lora is not None, self.module
        if layout is None:
            mixed, on_cpu = settings.runtime.mixed, self.device.type == "cpu"
            if mixed not in self.layouts:
                image = self.preprocessing(torch.zeros(1, *recipe.image_shape).movedim(-1, 1)).shape[1:]
                self.clients = None
                self.layouts[mixed] = probe(module.cpu(), tuple(image), recipe.classes, frozen, mixed, on_cpu)
            layout = replace(self.layouts[mixed], keeps_idle=settings.local.weight_decay > 0)
        check_layout(module, layout, frozen)
        return Blueprint(layout, pack(named_tensors(module), layout), self.device.type)

    def train(self, orders: Any, summed: bool, memory: Vector | None, models: Weights | list[Weights]) -> Reply:
        """Train a stack of orders, or a tree of stacks."""
        clients, starts = self._clients(), models if isinstance(models, list) else [models]
        clients.empty = self.empty
        return fold(orders, lambda stack: clients.work(stack, starts, memory, summed, self.wanted), Reply.join)

    def logits(self, split: str, rows: range, model: Weights) -> np.ndarray:
        with seeded(stream(self.experiment.settings.seed, "evaluation", rows.start), self.device):
            return passes.logits(self._clients().network, model, self._feed(split), np.array(rows))

    def export(self, model: Weights) -> dict[str, bytes]:
        assert self.experiment.layout
        return export.files(self.module, self.experiment.recipe, self.experiment.layout, model)

    def _clients(self) -> Clients:
        if self.clients is None or self.clients.experiment is not self.experiment:
            settings, layout = self.experiment.settings, self.experiment.layout
            assert layout
            mixed = settings.runtime.mixed
            if self.clients is None or (self.clients.layout, self.clients.network.mixed) != (layout, mixed):
                network = Network(self.module, layout, self.device, settings.lora is not None, mixed)
                self.clients = Clients(network, self._feed)
            self.clients.join(self.experiment)
        return self.clients

    def _feed(self, name: str) -> Feed:
        if name not in self.feeds:
            assert self.dataset
            split = self.dataset.splits[name]
            if name == "guide" and self.experiment.guide:
                split, pixels = self.experiment.guide, resident(self.experiment.guide, self.device)
            elif (pixels := self.stores.get(id(split.array))) is None:  # type: ignore[assignment]
                pixels = self.stores[id(split.array)] = resident(split, self.device)
            if name == "train":
                split = replace(split, labels=self.experiment.labels)
            self.feeds[name] = Feed(split, pixels, self.preprocessing, self.device)
        return self.feeds[name]
