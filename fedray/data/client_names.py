"""Users name a client by its site, or by its number."""

from collections.abc import Sequence

from fedray.base.errors import suggest


class ClientFinder:
    """Where any site is called by a number, a number always means that site, with or without zeros in front."""

    def __init__(self, count: int, names: Sequence[str] | None) -> None:
        self.count = count
        self.by_name = {name: client for client, name in enumerate(names or ())}
        self.by_digits = {int(name): client for name, client in self.by_name.items() if name.isdecimal()}

    def number_of(self, given: str) -> int:
        """Raise a LookupError that says what is wrong."""
        if given in self.by_name:
            return self.by_name[given]
        if given.isdecimal() and int(given) in self.by_digits:
            return self.by_digits[int(given)]
        if self.by_digits or (self.by_name and not given.isdecimal()):
            raise LookupError(f"no client is the site {given!r}. {suggest(given, self.by_name)}")
        if not (given.isdecimal() and int(given) < self.count):
            raise LookupError(f"client {given} is not one of 0 to {self.count - 1}.")
        return int(given)
