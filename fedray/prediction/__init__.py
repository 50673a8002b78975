"""A trained model is used here, with its run's own preparation of inputs. Each kind of input has a predictor."""

from pathlib import Path

from fedray.prediction.images import ImagePredictor
from fedray.prediction.masks import MaskPredictor
from fedray.prediction.predictor import Predictor
from fedray.prediction.tables import TablePredictor, TextPredictor
from fedray.storage.folder import RunFolder

_PREDICTORS: dict[str, type[Predictor]] = {"images": ImagePredictor, "table": TablePredictor, "text": TextPredictor}


def predictor_of(folder: RunFolder, best: bool = False, client: str | int | None = None) -> Predictor:
    about = folder.about()
    return (MaskPredictor if about["task"] == "segmentation" else _PREDICTORS[about["inputs"]])(folder, best, client)


def _load_pyfunc(path: str) -> Predictor:
    """Load a logged model. MLflow calls this from `mlflow.pyfunc.load_model`."""
    return predictor_of(RunFolder(Path(path)))
