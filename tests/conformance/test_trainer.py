"""Every trainer keeps these promises, and agrees with a plain PyTorch loop."""

import copy

import numpy as np
import pytest
import torch
from helpers import MODELS, QUICK, save_blobs
from implementations import implementations
from torch.nn.functional import cross_entropy

from fedray.accel.trainer import StackedTrainer
from fedray.base.determinism import pinned
from fedray.client.job import Caller
from fedray.client.worker import Trainers, Worker
from fedray.data.readers import sources
from fedray.federation.experiment import prepare
from fedray.federation.messages import Inspect
from fedray.methods.algorithms import Correction
from fedray.settings.loading import load
from fedray.training.batches import StepRows
from fedray.training.network import Mode
from fedray.training.plain import PlainTrainer
from fedray.training.settings import Local
from fedray.training.trainer import LocalJob, Trainer

TRAINERS = {PlainTrainer: lambda both: both.plain, StackedTrainer: lambda both: both.accelerated}
ROWS = [np.arange(23), np.arange(23, 37), np.arange(37, 43)]


class Bench:
    def __init__(self, kind):
        settings = load(QUICK, {"data": save_blobs(), "clients": 3, "model": f"{MODELS}:normed"})
        setup, store = prepare(settings, sources.load(settings.data))
        worker = Worker("cpu", setup, store)
        inspection = worker.handle(Inspect(), (), Caller())
        self.trainer = TRAINERS[kind](Trainers(worker.model, setup.with_model(inspection.facts)))
        self.layout = inspection.facts.layout
        self.start = inspection.first_model
        self.feed = worker._feed("train")
        self.module = copy.deepcopy(worker.model.module)

    def train(self, local, pull=0, wanted=lambda: True):
        rows = ROWS if self.trainer.stacks else ROWS[:1]
        jobs = [LocalJob(self.start, own, np.random.default_rng(len(own)), Correction(pull)) for own in rows]
        return self.trainer.train(jobs, self.feed, local, local.lr, wanted)

    def batch(self, step):
        return [tensor[:, 0] for tensor in self.feed.batch(step)]

    def by_hand(self, rows, local, pull):
        """Give the module after a job, and the job's mean loss."""
        module = copy.deepcopy(self.module).train()
        options = {"lr": local.lr, "weight_decay": local.weight_decay}
        if local.optimizer == "adamw":
            optimiser = torch.optim.AdamW(module.parameters(), **options)
        else:
            optimiser = torch.optim.SGD(module.parameters(), momentum=local.momentum, **options)
        losses = []
        for step in self.feed.steps([rows], [np.random.default_rng(len(rows))], local):
            inputs, targets = self.batch(step)
            optimiser.zero_grad()
            loss = cross_entropy(module(inputs), targets)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), local.clip or np.inf)
            for now, first in zip(module.parameters(), self.module.parameters()):
                now.grad += pull * (now - first).detach()
            optimiser.step()
            losses += [loss.item()] * len(inputs)
        return module, np.mean(losses)


@pytest.fixture(params=implementations(Trainer), ids=lambda kind: kind.__name__)
def bench(request):
    with pinned(1):
        yield Bench(request.param)


@pytest.mark.parametrize(
    ("options", "pull"),
    [({}, 0), ({"momentum": 0.9, "weight_decay": 0.01, "clip": 0.5}, 0.3), ({"optimizer": "adamw", "lr": 1e-3}, 0)],
    ids=str,
)
def test_jobs_end_as_in_a_plain_loop(bench, options, pull):
    local = Local(**{"epochs": 3, "batch_size": 4, "lr": 0.02, **options})
    trained = bench.train(local, pull)
    for rows, loss, change, buffers in zip(ROWS, trained.losses, trained.changes(), trained.buffers()):
        module, wanted_loss = bench.by_hand(rows, local, pull)
        assert loss == pytest.approx(wanted_loss, rel=1e-4)
        for name, values in bench.layout.named(bench.start.parameters + change).items():
            np.testing.assert_allclose(values, module.get_parameter(name).detach(), atol=2e-5)
        for slot, segment in zip(bench.layout.buffers, bench.layout.buffer_segments):
            np.testing.assert_allclose(buffers[segment], module.get_buffer(slot.name).flatten(), atol=2e-5)


def test_a_job_leaves_nothing_behind_for_the_next(bench):
    local = Local(epochs=3, batch_size=4, momentum=0.9)
    start = bench.start.parameters.tobytes()
    first = bench.train(local).changes().tobytes()
    bench.train(Local(batch_size=7), pull=1)
    assert bench.train(local).changes().tobytes() == first
    assert bench.start.parameters.tobytes() == start


def test_the_weighted_sum_is_that_of_the_changes(bench):
    trained = bench.train(Local(batch_size=4))
    factors = np.arange(1.0, 1 + len(trained.losses))
    np.testing.assert_allclose(trained.weighted_sum(factors), factors @ trained.changes(), atol=1e-5)


def test_a_job_that_is_no_longer_wanted_takes_no_step(bench):
    assert not bench.train(Local(batch_size=4), wanted=lambda: False).changes().any()


def test_loaded_models_give_the_modules_own_outputs_and_gradients(bench):
    step = StepRows.of_one_client(ROWS[0])
    inputs, targets = bench.batch(step)
    wanted = bench.module.eval()(inputs)
    cross_entropy(wanted, targets).backward()
    with bench.trainer.loaded([bench.start], Mode.PREDICT) as model:
        outputs = model.forward(bench.feed.batch(step).inputs)[:, 0]
        model.backward(cross_entropy(outputs, targets))
        gradients = bench.layout.named(model.take_gradients()[0].numpy())
    torch.testing.assert_close(outputs, wanted)
    for name, parameter in bench.module.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-5)
