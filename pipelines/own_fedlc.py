"""FedLC (Zhang et al., 2022), written as an algorithm of your own. Run: python pipelines/own_fedlc.py"""

from torch.nn.functional import cross_entropy

import fedray


class FedLC(fedray.Algorithm):
    """Ask for a wider margin from the classes that the client has few examples of."""

    tau: float = 1.0

    def loss(self, step):
        margins = self.tau * step.class_counts.clamp(min=1e-8) ** -0.25
        return cross_entropy(step.outputs - margins, step.targets)


if __name__ == "__main__":
    fedray.run({"algorithm": FedLC(), "partition.alpha": 0.1, "rounds": 5})
