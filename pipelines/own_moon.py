"""MOON (Li et al., 2021), written as an algorithm of your own. Run: python pipelines/own_moon.py"""

import torch
from torch.nn.functional import cosine_similarity, cross_entropy

import fedray


class Moon(fedray.Algorithm):
    """Draw the features toward the global model's, and away from those of the client's last model."""

    mu: float = 1.0
    temperature: float = 0.5

    def loss(self, step):
        if "previous" not in step.scratch:  # The scratch lasts for one job. The state is empty in a client's first.
            step.scratch["previous"] = step.frozen(step.state)
        others = (step.downloaded, step.scratch["previous"])
        cosines = torch.stack([cosine_similarity(step.features, step.on(model).features) for model in others], dim=1)
        first = torch.zeros(len(cosines), dtype=torch.long, device=cosines.device)
        return step.task_loss + self.mu * cross_entropy(cosines / self.temperature, first)

    def end(self, step):
        step.state.update(step.tensors())


if __name__ == "__main__":
    fedray.run({"algorithm": Moon(mu=2), "rounds": 5})
