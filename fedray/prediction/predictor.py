"""A predictor rebuilds a run's model from the run's folder."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn

from fedray.base import hub, references
from fedray.base.errors import InputError
from fedray.data.client_names import ClientFinder
from fedray.data.settings import Data
from fedray.models import building, lora, outputs
from fedray.models.building import Preprocessing
from fedray.models.recipe import Recipe
from fedray.models.settings import Lora, Model
from fedray.reports.tables import frame_of
from fedray.settings import yaml_files
from fedray.settings.loading import validate
from fedray.settings.schema import Settings
from fedray.storage.folder import RunFolder
from fedray.tasks.task import Column, Labels


class Predictor(ABC):
    """Each input is prepared from that input alone, so its answer is the same in any company."""

    def __init__(self, folder: RunFolder, best: bool = False, client: str | int | None = None) -> None:
        """With a `client`, it is that client's own model."""
        self.about = folder.about()
        self.lacks_client = client is None and bool(self.about.get("local_tensors"))
        weights = folder.path / ("best.safetensors" if best else "model.safetensors")
        if not weights.exists():
            raise InputError(f"{folder.path} has no {weights.name} yet. `fedray resume` writes it.")
        config = yaml_files.read(folder.config)
        self.data = validate(Data, config["data"])
        # Predicting needs no loss and no metric of the user's, so their code need not be at hand.
        task = {"kind": self.about["task"], **config.get("task", {}), "metrics": ()}
        if references.is_reference(task.get("loss") or ""):
            del task["loss"]
        self.task = validate(Settings, {"task": task}).task.bound(Labels.of(self.about))
        own = {} if client is None else _own_tensors(folder, client, best)
        self.recipe, self.module, self.preprocessing = self._rebuilt(config, weights, own)
        self.module.eval()

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """This is the recipe's shape of an input."""

    @abstractmethod
    def observe(self, source: Any) -> tuple[list[Column], np.ndarray]:
        """Give the columns that say where each input came from, and what the task observes of it."""

    def table(self, source: Any, output: Path | None = None) -> pd.DataFrame:
        """Give a row for each input: where it came from, and its prediction."""
        if output is not None:
            raise InputError(f"--output is the folder for masks, and {self.task.kind} gives a table. Redirect that.")
        names, observed = self.observe(source)
        return frame_of([*names, *self.task.columns(self.task.predictions(observed))])

    def predict(self, inputs: Any, params: Any = None) -> np.ndarray:
        """Give the predictions alone, as an array. MLflow calls this."""
        return self.task.predictions(self.observe(inputs)[1])

    @torch.no_grad()
    def outputs(self, inputs: Tensor) -> Tensor:
        if self.lacks_client:
            raise InputError("In this run only the clients have whole models. Name one with --client, or client=.")
        found = outputs.called(self.module, self.preprocessing(inputs).contiguous())
        return outputs.read(found, self.recipe, self.about["outputs"])

    def _rebuilt(
        self, config: dict[str, Any], weights: Path, own: dict[str, Tensor]
    ) -> tuple[Recipe, nn.Module, Preprocessing]:
        """Give the plain model, into which any adapters have been merged. A client's `own` tensors go over the rest."""
        adapters = validate(Lora, config["lora"]) if config.get("lora") else None
        if adapters is None or adapters.is_exact or not hub.is_named(config["model"]["name"]):
            spec = validate(Model, {**config["model"], "weights": str(weights)})
            recipe = Recipe.of(spec, None, 0, self.shape, self.task, self.about)
            module, preprocessing = building.build(recipe)
            module.load_state_dict(own, strict=False)
            return recipe, module, preprocessing
        recipe = Recipe.of(
            validate(Model, config["model"]), adapters, config["seed"], self.shape, self.task, self.about
        )
        base, preprocessing = building.build(recipe)
        adapted: Any = lora.adapt(base, recipe)
        building.load(adapted, weights.read_bytes(), str(weights), only_trainable=True)
        adapted.load_state_dict(own, strict=False)
        return recipe, adapted.merge_and_unload(), preprocessing


def _own_tensors(folder: RunFolder, client: str | int, best: bool) -> dict[str, Tensor]:
    """A client is given by its site's name or by its number. One with no file uses the global model."""
    names = folder.client_names()
    try:
        number = ClientFinder(len(folder.read("partition.json")), names).number_of(str(client))
    except LookupError as error:
        raise InputError(f"--client: {error}") from None
    if "local_tensors" not in folder.about():
        return {}
    result = folder.read("result.json") if best else {}
    path = folder.personal_file(
        number, names[number] if names else None, result.get("best_round") != result.get("rounds")
    )
    if not path.parent.exists():
        raise InputError(f"{path.parent} is missing. `fedray resume` writes it again.")
    try:
        return safetensors.torch.load_file(path) if path.exists() else {}
    except safetensors.SafetensorError:
        raise InputError(f"{path} is damaged. `fedray resume` writes it again.") from None
