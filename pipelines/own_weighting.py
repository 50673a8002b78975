"""A new weighting, compared with FedVG. Run: python pipelines/own_weighting.py"""

import math

import fedray


class GuideLoss(fedray.Guided):
    """Favour the clients whose models have a low loss on the guide set."""

    sharpness: float = 1.0  # A field is a setting: weighting.sharpness.

    def score(self, update):
        return math.exp(-self.sharpness * update.guide.loss)


if __name__ == "__main__":
    # A YAML file would name it as: weighting: {kind: own_weighting.py:GuideLoss, sharpness: 2}
    methods = {"FedVG": {"weighting": "fedvg"}, "Guide loss": {"weighting": GuideLoss(sharpness=2)}}
    base = {"rounds": 10, "partition.alpha": 0.1}
    fedray.compare({"output": "runs/own-weighting", "base": base, "methods": methods, "seeds": range(6)})
