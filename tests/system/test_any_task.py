"""Losses, tables and text against a plain PyTorch loop, and users' own losses, metrics, transforms and tasks."""

import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, blobs, cli, model_bytes, record_of, refusal, save_blobs, train
from safetensors.torch import save_file
from sklearn.metrics import brier_score_loss, recall_score
from task_files import notes, pairs, patients, saved, short_run, stays
from torch.nn import functional

import fedray
from fedray.models import catalogue

EPOCHS, LR = 7, 0.2


def federated_by_hand(run, model, loss_of):
    """Play FedAvg with full batches. `loss_of(model, rows)` takes a client's rows of the table, from splits.csv."""
    clients = pd.read_csv(run.folder / "splits.csv").query("split == 'train'").groupby("client")["row"].agg(list)
    for _ in range(run["rounds"]):
        trained = []
        for rows in clients:
            own = copy.deepcopy(model)
            optimiser = torch.optim.SGD(own.parameters(), LR)
            for _ in range(EPOCHS):
                optimiser.zero_grad()
                loss_of(own, rows).backward()
                optimiser.step()
            trained.append(own.state_dict())
        shares = clients.map(len) / clients.map(len).sum()
        model.load_state_dict({name: sum(s * state[name] for s, state in zip(shares, trained)) for name in trained[0]})
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), rtol=1e-3, atol=2e-5)
    return model


def run_from(model, frame, settings):
    save_file(model.state_dict(), "start.safetensors")
    local = {"local.epochs": EPOCHS, "local.lr": LR, "local.batch_size": 200, "model.weights": "start.safetensors"}
    return train({"data": saved(frame), "clients": 3, **local, **settings})


def rows_of(run, split):
    return pd.read_csv(run.folder / "splits.csv").query("split == @split")["row"].tolist()


def encoded(frame, train_rows):
    numbers = frame[["age", "dose"]]
    standard = (numbers - numbers.loc[train_rows].mean()) / numbers.loc[train_rows].std(ddof=0)
    return torch.tensor(standard.join(pd.get_dummies(frame["ward"])).to_numpy(np.float32))


def balanced(logits, labels):
    counts = labels.bincount(minlength=2)
    return (functional.cross_entropy(logits, labels, reduction="none") * len(labels) / 2 / counts[labels]).mean()


def focal(logits, labels):
    right = logits.softmax(1)[range(len(labels)), labels]
    return (-((1 - right) ** 2) * right.log()).mean()


def calibrated(logits, labels):
    return functional.cross_entropy(logits - labels.bincount(minlength=2) ** -0.25, labels)


@pytest.mark.parametrize("accelerate", [True, False], ids=["accelerated", "plain"])
@pytest.mark.parametrize(
    "loss", [functional.cross_entropy, balanced, focal, calibrated], ids=lambda loss: loss.__name__
)
def test_a_table_trains_as_in_a_plain_loop(loss, accelerate):
    frame, model = patients(), catalogue.mlp(5, 2, ())
    settings = {"partition": "site", "task.loss": loss.__name__, "runtime.accelerate": accelerate}
    run = run_from(model, frame, settings)
    inputs = encoded(frame, rows_of(run, "train"))
    labels = torch.tensor((frame["label"] == "well").to_numpy(np.int64))
    federated_by_hand(run, model, lambda own, rows: loss(own(inputs[rows]), labels[rows]))
    predictions = pd.read_csv(run.folder / "predictions.csv")
    assert predictions["label"].tolist() == frame["label"][predictions["row"]].tolist()
    np.testing.assert_allclose(
        predictions["well"], model(inputs[predictions["row"]]).softmax(1)[:, 1].detach(), atol=1e-4
    )


def test_a_regression_trains_as_in_a_plain_loop():
    frame, model = stays(), catalogue.linear(5, 1)
    run = run_from(model, frame, {"model.name": "linear"})
    inputs = encoded(frame, rows_of(run, "train"))
    trained = frame["label"][rows_of(run, "train")]
    targets = torch.tensor(((frame["label"] - trained.mean()) / trained.std(ddof=0)).to_numpy(np.float32))
    federated_by_hand(run, model, lambda own, rows: functional.mse_loss(own(inputs[rows])[:, 0], targets[rows]))
    test = frame.loc[rows_of(run, "test")]
    errors = run.predict(test)["prediction"].to_numpy() - test["label"]
    assert run["test_rmse"] == pytest.approx((errors**2).mean() ** 0.5, rel=1e-4) and run["test_r2"] > 0.99


def test_text_is_classified_as_in_a_plain_loop_with_no_padding():
    frame, model = notes(40), catalogue.Lstm(258, 3, each_token=False)
    run = run_from(model, frame, {"data.tokenizer": "bytes", "rounds": 1})
    tokens = [1 + torch.tensor([list(text.encode())]) for text in frame["text"]]
    labels = torch.tensor(frame["label"].astype("category").cat.codes.to_numpy(np.int64))

    def loss(own, rows):
        return functional.cross_entropy(torch.cat([own(tokens[row]) for row in rows]), labels[rows])

    federated_by_hand(run, model, loss)


def test_a_language_model_learns_the_responses_as_in_a_plain_loop():
    frame, model = pairs(24), catalogue.Lstm(258, 258, each_token=True)
    run = run_from(model, frame, {"rounds": 1})

    def loss(own, rows):
        losses = []
        for prompt, response in frame.loc[rows].to_numpy():
            tokens = 1 + torch.tensor([*f"{prompt}\n{response}".encode(), 256])
            each = functional.cross_entropy(own(tokens[None, :-1])[0], tokens[1:], reduction="none")
            losses.append(each[len(prompt) :])
        return torch.cat(losses).mean()

    federated_by_hand(run, model, loss)
    assert run["test_perplexity"] == pytest.approx(loss(model, rows_of(run, "test")).exp().item(), rel=1e-4)
    scored = run.predict(frame.loc[rows_of(run, "test")])
    assert np.average(scored["loss"], weights=scored["tokens"]) == pytest.approx(run["test_loss"], rel=1e-5)


METHODS = [
    {"schedule": "fedasync", "weighting": "fedvg", "compression": "topq", "algorithm": "fedprox"},
    {"schedule": "quorum", "algorithm": "elastic", "compression": "binary", "server": "adam"},
]


@pytest.mark.parametrize("task", ["table", "regression", "text", "language"])
@pytest.mark.parametrize("methods", METHODS, ids=lambda methods: methods["schedule"])
def test_each_task_trains_under_other_methods_and_resumes_to_the_same_bytes(task, methods):
    settings = {**short_run(task), **methods, "local.lr": 0.1}
    whole = train({**settings, "rounds": 3})
    resumed = fedray.resume(train(settings).folder, {"rounds": 3}, quiet=True)
    assert record_of(resumed) == record_of(whole)
    assert whole.history["val_loss"].nunique() == 3
    assert (resumed.folder / "predictions.csv").read_text() == (whole.folder / "predictions.csv").read_text()


def test_a_guide_table_is_prepared_as_the_training_table_is():
    guided = {"data": saved(patients()), "clients": 3, "weighting.kind": "fedvg"}
    own = train(guided)
    guide = patients().loc[rows_of(own, "guide")].iloc[:, ::-1]
    outside = train({**guided, "weighting.data": saved(guide, "guide.csv")})
    np.testing.assert_allclose(outside.events["weight"], own.events["weight"], rtol=1e-4)


def test_predict_matches_columns_by_name_and_gives_ids_back():
    frame = patients().assign(id=np.arange(160) + 500)
    run = train({"data": saved(frame), "clients": 3})
    shuffled = frame[["ward", "id", "dose", "age"]].rename(columns={"age": "AGE"}).assign(other=1)
    cli_output = cli("predict", run.folder, saved(shuffled, "new.csv")).stdout.splitlines()
    assert cli_output[0] == "row,id,prediction,ill,well" and cli_output[1].startswith("0,500,")
    pd.testing.assert_frame_equal(run.predict(shuffled), run.predict("table.csv"))
    with pytest.raises(fedray.InputError, match="no column named dose"):
        run.predict(frame.drop(columns="dose"))


def test_images_can_be_regressed():
    images, labels = blobs(200)
    run = train({"task": "regression", "clients": 2, "rounds": 6, "model": "mlp"}, data=(images, 30 + 2.5 * labels))
    assert run["test_r2"] > 0.9
    np.testing.assert_allclose(run.predict(images[:3])["prediction"], [30, 32.5, 35], atol=1)


def test_the_splits_of_an_archive_say_which_array_each_row_is_in():
    run = train({"data": save_blobs(), "clients": 3})
    splits = pd.read_csv(run.folder / "splits.csv")
    assert splits.groupby("of").size().to_dict() == {"train": 60, "val": 24, "test": 24}
    by_client = splits.query("split == 'train'").groupby("client")["row"].agg(list).tolist()
    assert by_client == json.loads((run.folder / "partition.json").read_text())


def smoothed(outputs, labels):
    return functional.cross_entropy(outputs, labels, label_smoothing=0.2, reduction="none")


def brier(labels, probabilities):
    return brier_score_loss(labels, probabilities[:, 1])


def sensitivity(labels, probabilities):
    return recall_score(labels, probabilities[:, 1] > 0.5, zero_division=np.nan)


def test_an_own_loss_trains_as_in_a_plain_loop():
    frame, model = patients(), catalogue.linear(5, 2)
    run = run_from(model, frame, {"model.name": "linear", "task.loss": smoothed})
    inputs = encoded(frame, rows_of(run, "train"))
    labels = torch.tensor((frame["label"] == "well").to_numpy(np.int64))
    federated_by_hand(run, model, lambda own, rows: smoothed(own(inputs[rows]), labels[rows]).mean())


def test_own_metrics_are_measured_and_point_the_right_way():
    settings = {"data": saved(patients()), "clients": 3, "task.metrics": [brier, sensitivity], "rounds": 30}
    run = train({**settings, "evaluate.best_by": "brier", "stop.target": 0.15})
    scores = run.history["val_brier"]
    assert scores.iloc[-1] <= 0.15 < scores.iloc[:-1].min() and run["best_round"] == run["rounds"] < 30
    predictions = pd.read_csv(run.folder / "predictions.csv")
    assert run["test_brier"] == pytest.approx(brier_score_loss(predictions["label"] == "well", predictions["well"]))
    assert json.loads((run.folder / "model.json").read_text())["metrics"]["sensitivity"] == "higher"
    assert "test_sensitivity" in run.details["sites"]["graz"]


def next_is_right(tokens, probabilities):
    return np.mean(probabilities.argmax(1) == tokens)


def test_a_language_models_own_metric_sees_only_the_predicted_tokens():
    run = train({**short_run("language"), "task.metrics": [next_is_right], "rounds": 1, "local.lr": 1})
    assert run["test_next_is_right"] == pytest.approx(run["test_accuracy"]) and run["test_accuracy"] > 0


def test_own_code_is_found_beside_the_settings_and_held_to_on_a_resume():
    Path("project").mkdir()
    code = Path("project/my_own_parts.py")
    code.write_text("def squared(outputs, labels):\n    return (outputs[:, 0] - labels) ** 2\n")
    Path("project/run.yaml").write_text("task: {loss: my_own_parts.py:squared}\nmodel: linear\noutput: out\n")
    run = fedray.run("project/run.yaml", {**QUICK, "local.lr": 0.001}, quiet=True)
    code.write_text(code.read_text().replace("** 2", "** 4.0"))
    with pytest.raises(fedray.InputError, match="code of a loss"):
        fedray.resume(run.folder)


def jitter(images, labels, generator):
    return images + 0.3 * torch.randn(images.shape, generator=generator), labels


def test_a_transform_is_drawn_afresh_and_alike_on_both_trainers():
    from torchvision.transforms import v2

    base = {"data": save_blobs(), "clients": 3, "model": "mlp", "local.batch_size": 8, "local.epochs": 3}
    for transform in (jitter, v2.RandomErasing(p=1)):
        fast, plain = (train({**base, "local.transform": transform, "runtime.accelerate": on}) for on in (True, False))
        torch.testing.assert_close(fast.model.state_dict(), plain.model.state_dict(), rtol=1e-3, atol=1e-5)
        assert (
            model_bytes(fast) == model_bytes(train({**base, "local.transform": transform})) != model_bytes(train(base))
        )
    draws = []
    train(
        {
            **base,
            "local.transform": lambda images, rng: draws.append(rng.random()) or images,
            "runtime.accelerate": False,
        }
    )
    assert len(set(draws)) == len(draws) > 2 * 3 * 60 / 8


class Quantile(fedray.Task):
    """Predict the stay that only a share of patients exceed."""

    level: float = 0.5
    reads = "regression"

    def losses(self, outputs, targets):
        errors = targets.float() - outputs[:, 0]
        return torch.maximum(self.level * errors, (self.level - 1) * errors)


def test_an_own_task_trains_resumes_and_predicts():
    settings = {
        "data": saved(stays(400)),
        "task": Quantile(level=0.9),
        "model": "linear",
        "clients": 2,
        "local.epochs": 9,
    }
    run = fedray.resume(train(settings).folder, {"rounds": 8}, quiet=True)
    frame = stays(400)
    assert (run.predict(frame)["output 0"] > frame["label"]).mean() == pytest.approx(0.9, abs=0.1)
    assert [key for key in run if key.startswith("test_")] == ["test_loss", "test_client_loss"]


class Cautious(fedray.Regression):
    """Predict a little more than the model does, and measure only the mean error."""

    tau: float = 0.0

    def predictions(self, outputs):
        return super().predictions(outputs) + self.tau

    def measures(self):
        return {name: metric for name, metric in super().measures().items() if name in ("mae", "loss")}


def test_a_subclass_keeps_its_settings_to_predict_and_may_measure_less():
    run = train({"data": saved(stays()), "task": Cautious(tau=50), "clients": 2})
    assert run.predict(stays())["prediction"].min() > 50
    assert [key for key in run if key.startswith("test_")] == [
        "test_mae",
        "test_loss",
        "test_client_mae",
        "test_client_loss",
    ]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"task.loss": lambda outputs, labels: smoothed(outputs, labels).mean()}, "reduction='none'"),
        ({"task.loss": lambda outputs, labels: (outputs.argmax(1) != labels).float()}, "no gradient"),
        ({"task.loss": "mse"}, "no loss 'mse'"),
        ({"task.loss": "focall"}, "Did you mean focal"),
        ({"task.gamma": 1}, "task.gamma"),
        ({"task.metrics": [lambda labels, chances: 1.0]}, "a name of its own"),
        ({"task.metrics": [recall_score]}, "recall_score must give one number"),
        ({"evaluate.best_by": "rmse"}, "has no metric rmse"),
        ({"local.transform": lambda rows: rows[:, :2]}, "must keep the inputs"),
        ({"local.flip": True}, "local.flip"),
        ({"model": "cnn"}, "Use mlp, linear"),
        ({"data": "stays.csv", "stop.val_accuracy": 0.9}, "stop.target"),
        ({"data": "stays.csv", "partition.label_noise": 0.1}, "partition.label_noise"),
        ({"data": "digits", "model": "hf/some/model"}, "not a model for classification on images"),
    ],
)
def test_what_cannot_work_is_named_before_anything_is_written(settings, cause):
    saved(stays(), "stays.csv")
    assert cause in refusal({"data": saved(patients()), "clients": 3, **settings})
