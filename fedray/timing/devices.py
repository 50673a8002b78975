"""How fast each client computes and communicates."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from fedray.base.errors import InputError
from fedray.base.parts import BadKey, Choice, Decay, Part, Share
from fedray.data.readers.tables import Table

SPEEDS = ("samples_per_second", "upload_mbps", "download_mbps")


@dataclass(frozen=True)
class Fleet:
    """One entry for each client."""

    samples_per_second: np.ndarray
    upload_mbps: np.ndarray
    download_mbps: np.ndarray
    latency_seconds: np.ndarray
    dropout: np.ndarray

    def durations(self, samples: np.ndarray, bytes_down: int, bytes_up: int) -> np.ndarray:
        transfer = 8e-6 * (bytes_down / self.download_mbps + bytes_up / self.upload_mbps)
        return self.latency_seconds + transfer + samples / self.samples_per_second


class Devices(Part):
    @abstractmethod
    def fleet(self, clients: int, rng: np.random.Generator) -> Fleet: ...


class Scaled(Devices):
    """Devices that are faster or slower copies of a typical one."""

    samples_per_second: PositiveFloat = Field(200.0, description="Training speed of the typical device.")
    upload_mbps: PositiveFloat = Field(5.0, description="Its upload rate, in 10⁶ bits a second.")
    download_mbps: PositiveFloat = Field(20.0, description="Its download rate.")
    latency_seconds: NonNegativeFloat = Field(0.05, description="Added once to every job.")
    dropout: Decay = Field(0.0, description="The chance that a job is lost.")

    @abstractmethod
    def factors(self, clients: int, rng: np.random.Generator) -> np.ndarray:
        """For each client, a factor on its compute speed and one on its bandwidth."""

    def fleet(self, clients: int, rng: np.random.Generator) -> Fleet:
        compute, network = self.factors(clients, rng).T
        return Fleet(
            self.samples_per_second * compute,
            self.upload_mbps * network,
            self.download_mbps * network,
            np.full(clients, self.latency_seconds),
            np.full(clients, self.dropout),
        )


class Lognormal(Scaled):
    """Compute speed and bandwidth are drawn independently around the typical device's."""

    kind: str = "lognormal"
    sigma: float = Field(0.5, ge=0, le=10, description="Spread of the logarithm; at 1, a sixth are 2.7× slower.")

    def factors(self, clients: int, rng: np.random.Generator) -> np.ndarray:
        return rng.lognormal(0, self.sigma, (clients, 2))


class Equal(Scaled):
    """All devices alike."""

    kind: str = "equal"

    def factors(self, clients: int, rng: np.random.Generator) -> np.ndarray:
        return np.ones((clients, 2))


class Tiers(Scaled):
    """A few classes of device, dealt to clients at random."""

    kind: str = "tiers"
    speeds: list[PositiveFloat] = Field([2.0, 1.0, 0.2], description="Each tier's factor on compute and bandwidth.")
    shares: list[Share] = Field([0.3, 0.5, 0.2], description="Each tier's share of the clients.")

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if len(self.shares) != len(self.speeds) or abs(sum(self.shares) - 1) > 0.011:
            raise BadKey("shares", f"give one share for each of the {len(self.speeds)} speeds, with a sum of 1.")
        return self

    def factors(self, clients: int, rng: np.random.Generator) -> np.ndarray:
        tiers = np.searchsorted(np.cumsum(self.shares)[:-1], (rng.permutation(clients) + 0.5) / clients)
        return np.repeat(np.array(self.speeds)[tiers, None], 2, axis=1)


class DeviceTable(Devices):
    """Read each client's device from a table."""

    kind: str = "file"
    path: str = Field(description="A CSV: client, " + ", ".join(SPEEDS) + ", and optionally latency_seconds, dropout.")

    def fleet(self, clients: int, rng: np.random.Generator) -> Fleet:
        table = Table(Path(self.path), ("client", *SPEEDS), ("latency_seconds", "dropout"))
        found: dict[int, list[float]] = {}
        for row in table.rows:
            client = table.number(row, "client")
            if not client.is_integer() or not 0 <= client < clients:
                raise row.error(f"client {client:g} is not one of 0 to {clients - 1}. Renumber it, or set clients.")
            if client in found:
                raise row.error(f"client {client:g} is listed twice. Keep one row.")
            values = {name: table.number(row, name) for name in (*SPEEDS, "latency_seconds", "dropout")}
            for name, value in values.items():
                if value < 0 or (name in SPEEDS and value == 0) or (name == "dropout" and value > 1):
                    wanted = "above 0" if name in SPEEDS else "from 0 to 1" if name == "dropout" else "0 or more"
                    raise row.error(f"{name} is {value:g}, and must be {wanted}.")
            found[int(client)] = list(values.values())
        if missing := [client for client in range(clients) if client not in found]:
            raise InputError(
                f"{self.path} has no row for client {missing[0]} ({len(missing)} of {clients} are missing). "
                "Add them, or set clients to match."
            )
        fleet = Fleet(*np.array([found[client] for client in range(clients)]).T)
        if (fleet.dropout == 1).all():
            raise InputError(f"{self.path}: every client has a dropout of 1, so nothing would arrive. Lower some.")
        return fleet


DEVICES = Choice(Devices, (Lognormal, Equal, Tiers, DeviceTable))
