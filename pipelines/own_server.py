"""A compressor, a server optimiser and a schedule of your own. Run: python pipelines/own_server.py"""

import numpy as np

import fedray


class Half(fedray.Compressor):
    def length(self, size):
        return 2 * size

    def encode(self, vector, rng):
        return vector.astype(np.float16).tobytes()

    def decode(self, payload, size):
        return np.frombuffer(payload, np.float16)


class Nesterov(fedray.ServerOptimiser):
    def direction(self, delta, state):
        state["velocity"] = 0.5 * state.get("velocity", 0) + delta
        return delta + 0.5 * state["velocity"]


class MedianDeadline(fedray.Schedule):
    def deadline(self, timeline):
        return float(np.median(timeline.durations))


if __name__ == "__main__":
    fedray.run({"compression": Half(), "server": Nesterov(), "schedule": MedianDeadline(), "rounds": 5})
