import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import MODELS, QUICK, cli, model_bytes, refusal, train, words

import fedray
from fedray.settings.loading import load
from fedray.settings.trees import parse_overrides
from fedray.timing.devices import DeviceTable


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("round=3", "Did you mean rounds?"),
        ("local.epoch=3", "Did you mean local.epochs?"),
        ("lr=0.1", "local.lr"),
        ("algorithm.mu=0.1", "algorithm.mu: kind fedavg would ignore"),
        ("compression.q=0.1", "topq or binary"),
        ("compression.error_feedback=false", "would ignore"),
        ("algorithm.kind=fedprx", "Did you mean fedprox?"),
        ("data.name=blodmnist", "Did you mean bloodmnist?"),
        ("model.name=resnet", "Did you mean resnet"),
        ("model.name=nowhere:build", "Cannot import"),
        ("model.pretrained=true", "no pretrained"),
        ("local.lr=-1", "local.lr: it should be greater than 0"),
        ("local.lr=.nan", "local.lr"),
        ("local.lr=0,1", "local.lr"),
        ("rounds=true", "rounds"),
        ("local=3", "local is a section"),
        ("clients=5000", "more than the 1294 training samples"),
        ("clients_per_round=21", "more than the 20 clients"),
        ("schedule=timeout", "schedule.seconds is needed"),
        ("schedule={kind: fedasync, b: 3}", "schedule.b"),
        ("local={optimizer: adamw, momentum: 0.9}", "local.momentum"),
        ("local={epochs: 2, steps: 3}", "local.steps"),
        ("compression={kind: topq, count: 99999}", "compression.count"),
        ("schedule={kind: fedbuff, buffer: 50}", "never fill"),
        ("tracking={uri: mlruns, enabled: true}", "sqlite:///"),
    ],
)
def test_bad_settings_are_named(word, cause):
    assert cause in refusal(parse_overrides([word]))


def test_the_command_line_exits_2_without_a_traceback_or_a_folder():
    done = cli("run", "local.lrr=1", status=2)
    assert done.stderr == "Error: local.lrr: unknown key. Did you mean local.lr?\n" and not list(Path().iterdir())
    assert "missing.yaml" in cli("run", "missing.yaml", status=2).stderr


def test_an_exception_in_a_users_model_comes_with_its_traceback():
    done = cli("run", *words({**QUICK, "runtime.actors": 1, "model": f"{MODELS}:Broken"}), status=1)
    assert 'raise ValueError("a bug in my model")' in done.stderr and not Path("runs").exists()


def test_running_out_of_memory_names_the_setting():
    with pytest.raises(fedray.RunError, match=r"runtime\.stack"):
        train({"model": f"{MODELS}:Greedy"})


def test_a_sparse_buffer_is_refused_by_name():
    assert "the buffer edges is sparse" in refusal({"model": f"{MODELS}:with_graph"})


def test_config_yaml_repeats_the_run_but_never_over_it():
    run = train({"schedule": "fedasync", "compression": "binary", "local.steps": 2, "output": "first"})
    assert model_bytes(fedray.run("first/config.yaml", {"output": "second"})) == model_bytes(run)
    with pytest.raises(fedray.InputError, match="holds another run"):
        fedray.run("first/config.yaml")


def test_changing_a_kind_drops_the_files_keys():
    file = {"schedule": {"kind": "timeout", "seconds": 3}, "partition": {"alpha": 9}}
    assert load(file, {"schedule.kind": "quorum"}).schedule.kind == "quorum"
    assert load(file, {"schedule.kind": "timeout", "partition.kind": "dirichlet"}) == load(file)
    assert load({"schedule": "fedbuff"}).weighting.kind == "uniform"


def test_yaml_as_people_save_it():
    Path("sub").mkdir()
    Path("sub/a.yaml").write_bytes(
        b"\xef\xbb\xbflocal:\r\n  lr: 1e-3\r\nstop:\r\nseed: 010\r\ndata.name: x.npz\r\ntracking: {experiment: no}\r\n"
    )
    settings = load("sub/a.yaml")
    assert (settings.local.lr, settings.seed, settings.tracking.experiment) == (0.001, 10, "no")
    assert settings.data.name == str(Path("sub/x.npz").absolute())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rounds: 1\nrounds: 2", "line 2: found duplicate key"),
        ("local: {lr: 1}\nlocal.lr: 2", "set twice"),
        ("local:\n\tlr: 1", "not tabs"),
        ("rounds:3", "space after each colon"),
        ("a: !!python/object/apply:os.getcwd []", "constructor"),
        ("a: " + "[" * 5000, "limit"),
        ("a: &a [*a]", "inside itself"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)), "limit"),
        ("#" * 300_000, "limit"),
    ],
    ids=range(9),
)
def test_bad_yaml_is_refused_with_its_cause(text, cause):
    Path("a.yaml").write_text(text)
    with pytest.raises(fedray.InputError, match=cause):
        load("a.yaml")


def fleet(text):
    Path("d.csv").write_bytes(text.encode())
    return np.array(list(vars(DeviceTable(path="d.csv").fleet(2, None)).values())).T.tolist()


HEADER = "client,samples_per_second,upload_mbps,download_mbps"


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER},dropout\n0,1500,1.125,20,0.1\n1,80,0.5,8,",
        "\ufeffMy devices;;\r\n\r\nDropout;CLIENT;Upload Mbps;download_mbps;samples_per_second\r\n"
        ";1;0,5;8;80\r\n;;;;\r\n10%;0;1,125;20;1500\r\n",
        f"{HEADER},dropout,note\n0, 1.5e3 ,1.125,20,.1,x\n\n1.0,80,0.5,8,0,y\n".replace(",", "\t"),
    ],
)
def test_device_tables_as_people_save_them(text):
    assert fleet(text) == [[1500, 1.125, 20, 0, 0.1], [80, 0.5, 8, 0, 0]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{HEADER}\n0,1,1,1", "no row for client 1"),
        (f"{HEADER}\n0,1,1,1\n1,0,1,1", "line 3: samples_per_second is 0"),
        (f"{HEADER}\n1,1,1,1\n2,1,1,1", "line 3: client 2"),
        (f"{HEADER}\n0,1,1,1\n0,1,1,1", "twice"),
        (f'{HEADER}\n0,"1,500",1,1\n1,1,1,1', "thousands"),
        (f"{HEADER}\n0,1,5,1,1\n1,1,1,1", "more cells"),
        (f"{HEADER},latency\n0,1,1,1,1\n1,1,1,1,1", "latency_seconds"),
        ("client,speed\n0,1", "no column named samples_per_second"),
    ],
)
def test_bad_device_tables_name_the_line(text, cause):
    with pytest.raises(fedray.InputError, match=cause):
        fleet(text)


def test_importing_and_checking_settings_load_nothing_heavy_and_change_nothing():
    script = """
import os, signal, sys, logging
before = dict(os.environ), signal.getsignal(signal.SIGTERM), list(logging.root.handlers)
import fedray, fedray.cli
[getattr(fedray, name) for name in fedray.__all__]
fedray.settings.loading.load({"data": "bloodmnist", "weighting": "fedvg"})
assert before == (dict(os.environ), signal.getsignal(signal.SIGTERM), logging.root.handlers)
assert not {"torch", "ray", "mlflow", "pandas", "optuna"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
