"""What a ledger asks of its database."""

import enum
from collections.abc import Callable
from typing import Protocol

import sqlalchemy as sql


class Scope(enum.Enum):
    """What a transaction covers, unless that is the one licence that an id names."""

    READING = enum.auto()  # It sees the whole ledger as of one moment, and writes nothing.
    WHOLE = enum.auto()  # No other transaction writes while it lasts.


class Database(Protocol):
    engine: sql.Engine
    where: str  # For messages, so it has no password.
    remedy: str  # For damage.

    def begin(self, connection: sql.Connection, scope: Scope | str) -> None:
        """Take the lock before the first read, so that no two grants see the same balance."""

    def create_if_new(self, create: Callable[[sql.Connection], None]) -> None:
        """Run `create` if there has never been a ledger here, once however many processes ask."""

    def check_room(self) -> None:
        """Raise if a grant might not fit, though a smaller write does."""

    def hint(self, error: BaseException) -> str:
        """What to do about an error of the database's driver."""
