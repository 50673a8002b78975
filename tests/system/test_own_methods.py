import sys
from pathlib import Path

import pytest
import torch
from helpers import refusal, train

import fedray

top_level_lambda = lambda channels, classes: torch.nn.Sequential(  # noqa: E731
    torch.nn.Flatten(), torch.nn.utils.weight_norm(torch.nn.Linear(64, classes))
)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_lambda_with_weight_norm_trains():
    assert train({"rounds": 10}, model=top_level_lambda)["test_accuracy"] > 0.4


def test_mistakes_in_a_class_are_refused_before_training():
    class Unfinished(fedray.Weighting):
        pass

    class Twice(fedray.Schedule):
        def choose(self, timeline):
            return [0, 0]

    Path("misspelt.py").write_text("def build(:")
    assert "must define score" in refusal({"weighting": Unfinished})
    assert "distinct clients" in refusal({"schedule": Twice})
    assert "subclass of fedray.Compressor" in refusal({"compression": Twice})
    assert "misspelt.py, line 1" in refusal({"model": "misspelt:build"})


def test_scores_that_cannot_weigh_are_reported(capsys):
    class Constant(fedray.Weighting):
        value: float

        def score(self, update):
            return self.value

    train({"weighting": Constant(value=0)})
    assert "every update scored 0" in capsys.readouterr().err
    for value, cause in ((1e-60, "too far from 1"), (-1, "0 or more")):
        with pytest.raises(fedray.RunError, match=cause):
            train({"weighting": Constant(value=value)})


def test_a_resume_notices_an_edited_method():
    code = "import fedray\nclass Mine(fedray.Weighting):\n    def score(self, update):\n        return {}\n"
    Path("edited.py").write_text(code.format(1))
    run = train({"weighting": "edited:Mine"})
    Path("edited.py").write_text(code.format("update.size"))
    del sys.modules["edited"]
    with pytest.raises(fedray.InputError, match="code of weighting has changed"):
        fedray.resume(run.folder, {"rounds": 3})


def test_an_uncompressed_update_is_what_the_algorithm_sends():
    class Halved(fedray.Algorithm):
        def message(self, delta, work):
            return delta / 2

    halved, slowed = (train({"model": "mlp", **settings}) for settings in ({"algorithm": Halved}, {"server.lr": 0.5}))
    assert halved["test_loss"] == pytest.approx(slowed["test_loss"], rel=1e-5)
