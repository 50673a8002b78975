"""The workers turn the last round's models, and the best round's, into files for the run folder."""

from fedray.base import files
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Export, ExportClients
from fedray.federation.pool import Pool
from fedray.server import own_models
from fedray.server.own_models import Models
from fedray.storage.folder import RunFolder


def write_models(experiment: Experiment, pool: Pool, folder: RunFolder, last: Models, best: Models | None) -> None:
    """`best` is None if the last round is the best."""
    call = pool.submit(Export("model.safetensors", with_adapters=True), last.weights)
    if best is None:
        contents = pool.result(call)
        contents["best.safetensors"] = contents["model.safetensors"]
    else:
        best_call = pool.submit(Export("best.safetensors", with_adapters=False), best.weights)
        contents = pool.result(best_call) | pool.result(call)
    folder.write_files(contents)
    if experiment.settings.personal.personalises:
        folder.clear_personal_files()
        _write_personal(experiment, pool, folder, last, is_best=False)
        if best:
            _write_personal(experiment, pool, folder, best, is_best=True)


def _write_personal(experiment: Experiment, pool: Pool, folder: RunFolder, models: Models, is_best: bool) -> None:
    names = experiment.roster.client_names
    clients = list(range(len(experiment.roster.sizes)))
    folder.personal_file(0, None, is_best).parent.mkdir()
    for contents in own_models.ask(experiment, pool, models, clients, ExportClients):
        for client, content in contents.items():
            files.write(folder.personal_file(client, names[client] if names else None, is_best), content.data)
