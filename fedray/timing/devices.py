"""A client's device decides how fast the client computes and communicates."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from fedray.base.errors import InputError
from fedray.base.parts import BadKey, Choice, Decay, Part, Share
from fedray.data.readers.tables import Row, Table

SPEEDS = ("samples_per_second", "upload_mbps", "download_mbps")
_OPTIONAL_COLUMNS = ("latency_seconds", "dropout")
_MEGABITS_PER_BYTE = 8e-6


@dataclass(frozen=True)
class Fleet:
    """This describes all the clients' devices. Each array has an entry for each client."""

    samples_per_second: np.ndarray
    upload_mbps: np.ndarray
    download_mbps: np.ndarray
    latency_seconds: np.ndarray
    dropout: np.ndarray

    def durations(self, samples: np.ndarray, bytes_down: int, bytes_up: int, exchanges: int = 1) -> np.ndarray:
        """Return the seconds that a job takes on each client, if it trains on so many samples."""
        transfer = _MEGABITS_PER_BYTE * (bytes_down / self.download_mbps + bytes_up / self.upload_mbps)
        return exchanges * self.latency_seconds + transfer + samples / self.samples_per_second


class Devices(Part):
    """This is the base of the ways to give each client a device."""

    @abstractmethod
    def fleet(self, clients: int, rng: np.random.Generator) -> Fleet: ...


class Scaled(Devices):
    """These devices are faster or slower copies of a typical one."""

    samples_per_second: PositiveFloat = Field(200.0, description="Training speed of the typical device.")
    upload_mbps: PositiveFloat = Field(5.0, description="Its upload rate, in 10⁶ bits a second.")
    download_mbps: PositiveFloat = Field(20.0, description="Its download rate.")
    latency_seconds: NonNegativeFloat = Field(0.05, description="Added once to every job.")
    dropout: Decay = Field(0.0, description="The chance that a job is lost.")

    @abstractmethod
    def factors(self, clients: int, rng: np.random.Generator) -> np.ndarray:
        """Return a row for each client, with a factor on its compute speed and one on its bandwidth."""

    def fleet(self, clients: int, rng: np.random.Generator) -> Fleet:
        compute, network = self.factors(clients, rng).T
        return Fleet(
            samples_per_second=self.samples_per_second * compute,
            upload_mbps=self.upload_mbps * network,
            download_mbps=self.download_mbps * network,
            latency_seconds=np.full(clients, self.latency_seconds),
            dropout=np.full(clients, self.dropout),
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
        # The tolerance lets three shares of 0.33 pass.
        if len(self.shares) != len(self.speeds) or abs(sum(self.shares) - 1) > 0.011:
            raise BadKey("shares", f"give one share for each of the {len(self.speeds)} speeds, with a sum of 1.")
        return self

    def factors(self, clients: int, rng: np.random.Generator) -> np.ndarray:
        # Evenly spaced quantiles give each tier its share of the clients as exactly as whole numbers allow.
        quantiles = (rng.permutation(clients) + 0.5) / clients
        tiers = np.searchsorted(np.cumsum(self.shares)[:-1], quantiles)
        return np.repeat(np.array(self.speeds)[tiers, None], 2, axis=1)


class DeviceTable(Devices):
    """Read each client's device from a table."""

    kind: str = "file"
    path: str = Field(description="A CSV: client, " + ", ".join(SPEEDS) + ", and optionally latency_seconds, dropout.")

    def fleet(self, clients: int, rng: np.random.Generator) -> Fleet:
        table = Table(Path(self.path), ("client", *SPEEDS), _OPTIONAL_COLUMNS)
        found: dict[int, list[float]] = {}
        for row in table.rows:
            client = table.number(row, "client")
            if not client.is_integer() or not 0 <= client < clients:
                raise row.error(f"client {client:g} is not one of 0 to {clients - 1}. Renumber it, or set clients.")
            if client in found:
                raise row.error(f"client {client:g} is listed twice. Keep one row.")
            found[int(client)] = _read_device(table, row)
        if missing := [client for client in range(clients) if client not in found]:
            raise InputError(
                f"{self.path} has no row for client {missing[0]} ({len(missing)} of {clients} are missing). "
                "Add them, or set clients to match."
            )
        fleet = Fleet(*np.array([found[client] for client in range(clients)]).T)
        if (fleet.dropout == 1).all():
            raise InputError(f"{self.path}: every client has a dropout of 1, so nothing would arrive. Lower some.")
        return fleet


def _read_device(table: Table, row: Row) -> list[float]:
    """Return a row's numbers in the order of the fields of `Fleet`."""
    values = {name: table.number(row, name) for name in (*SPEEDS, *_OPTIONAL_COLUMNS)}
    for name, value in values.items():
        if name in SPEEDS and value <= 0:
            raise row.error(f"{name} is {value:g}, and must be above 0.")
        if name == "latency_seconds" and value < 0:
            raise row.error(f"{name} is {value:g}, and must be 0 or more.")
        if name == "dropout" and not 0 <= value <= 1:
            raise row.error(f"{name} is {value:g}, and must be from 0 to 1.")
    return list(values.values())


DEVICES = Choice(Devices, (Lognormal, Equal, Tiers, DeviceTable))
