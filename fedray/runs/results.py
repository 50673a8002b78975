"""A finished run is read back from its folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from fedray.prediction.predictor import Predictor


class Run(Mapping[str, Any]):
    """A finished run. Index it as you would its `result.json`: `run["test_accuracy"]`."""

    def __init__(self, folder: str | os.PathLike[str], keep_alive: Any = None) -> None:
        from fedray.storage.folder import RunFolder

        self.folder = Path(folder).absolute()
        self._files = RunFolder(self.folder)
        self.result: dict[str, Any] = self._files.read("result.json")
        self._keep_alive = keep_alive
        self._global_predictors: dict[bool, Predictor] = {}

    def __getitem__(self, key: str) -> Any:
        return self.result[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.result)

    def __len__(self) -> int:
        return len(self.result)

    def __repr__(self) -> str:
        metric = next(key for key in self if key.startswith("val_"))
        return f"Run({str(self.folder)!r}, rounds={self['rounds']}, {metric}={self[metric]})"

    @property
    def history(self) -> pd.DataFrame:
        """A row a round."""
        import pandas as pd

        return pd.DataFrame(self._files.history())

    @property
    def events(self) -> pd.DataFrame:
        """A row a client job."""
        import pandas as pd

        return pd.DataFrame(self._files.events())

    @property
    def details(self) -> dict[str, Any]:
        """Test results by class, client and site."""
        return self._files.read("details.json")

    @property
    def clients(self) -> pd.DataFrame:
        """A row a client, as in `clients.csv`."""
        from fedray.reports.clients import Clients

        has_details = (self.folder / "details.json").exists()
        return Clients.of_run(self._files).frame(self.details if has_details else {})

    @property
    def model(self) -> nn.Module:
        """The final global model, on the CPU and in eval mode, with any LoRA merged."""
        return self._predictor(False, None).module

    @property
    def best_model(self) -> nn.Module:
        """The global model of `best_round`, in the same form."""
        return self._predictor(True, None).module

    def client_model(self, client: str | int, *, best: bool = False) -> nn.Module:
        """The model that a client uses, by its site's name or its number."""
        return self._predictor(best, client).module

    def predict(
        self,
        images: Any,
        *,
        best: bool = False,
        client: str | int | None = None,
        output: str | os.PathLike[str] | None = None,
    ) -> pd.DataFrame:
        """Predict on the kind of data that the run trained on, with the final model or that of `best_round`.

        With a `client`, it is that client's own model. A segmentation writes its masks into the folder `output`.
        """
        return self._predictor(best, client).table(images, None if output is None else Path(output))

    def _predictor(self, best: bool, client: str | int | None) -> Predictor:
        """The global models are kept. A client's is built anew, since there may be thousands."""
        from fedray.prediction import predictor_of

        if client is not None:
            return predictor_of(self._files, best, client)
        if best not in self._global_predictors:
            self._global_predictors[best] = predictor_of(self._files, best)
        return self._global_predictors[best]
