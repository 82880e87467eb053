"""A ledger in PostgreSQL, which any number of brokers may share. Needs the `postgres` extra."""

import weakref
from collections.abc import Callable

import psycopg
import sqlalchemy as sql
from psycopg.conninfo import conninfo_to_dict

from semiopen.formats.errors import LicenseError
from semiopen.vendor_sdk.ledger.databases.interface import Scope
from semiopen.vendor_sdk.ledger.schema import about

# A database that has gone silent must become an error, so that the enclave tries again.
_UNLESS_GIVEN = {
    "application_name": "semiopen",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "20000",
}
# A frozen process loses its locks before those that wait for them give up. And a grant is on the
# disk before it is sent, even if the server is set to answer sooner.
_SETTINGS = sql.text(
    "SELECT set_config('lock_timeout', '30s', true),"
    " set_config('idle_in_transaction_session_timeout', :idle, true),"
    " set_config('synchronous_commit',"
    " replace(current_setting('synchronous_commit'), 'off', 'on'), true)"
)
# These are locks on names and not on rows, since a licence that is being opened has no row yet.
_LOCK_WHOLE = sql.text("SELECT pg_advisory_xact_lock(hashtext('semiopen'), 0)")
_LOCK_ONE = sql.text(
    "SELECT pg_advisory_xact_lock_shared(hashtext('semiopen'), 0),"
    " pg_advisory_xact_lock(hashtext('semiopen licence'), hashtext(:license_id))"
)


class Postgresql:
    remedy = "Restore the database, or run `semiopen keys restore` on a good backup with a new one."

    def __init__(self, url: str) -> None:
        given = _read_url(url)
        host = ":".join(filter(None, (given.get("host"), given.get("port"))))
        self.where = f"postgresql://{host}/{given.get('dbname', '')}"
        self.engine = sql.create_engine(
            "postgresql+psycopg://",
            connect_args=_UNLESS_GIVEN | given,
            # Whatever the server's default, a read that follows a lock sees what its holder wrote.
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            hide_parameters=True,
        )
        weakref.finalize(self, self.engine.dispose)

    def begin(self, connection: sql.Connection, scope: Scope | str) -> None:
        if scope is Scope.READING:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        elif scope is Scope.WHOLE:
            connection.execute(_SETTINGS, {"idle": "5min"})  # It may wait for another database.
            connection.execute(_LOCK_WHOLE)
        else:
            connection.execute(_SETTINGS, {"idle": "20s"})
            connection.execute(_LOCK_ONE, {"license_id": scope})

    def create_if_new(self, create: Callable[[sql.Connection], None]) -> None:
        with self.engine.begin() as connection:
            if sql.inspect(connection).has_table(about.name):
                return
            self.begin(connection, Scope.WHOLE)
            if not sql.inspect(connection).has_table(about.name):
                create(connection)

    def check_room(self) -> None:
        """The server's disk cannot be seen from here, and a full one refuses every write."""

    def hint(self, error: BaseException) -> str:
        return "Check the URL, that the server is running, and that this user may write there."


def _read_url(url: str) -> dict[str, str]:
    """As libpq reads it. No error quotes it, since it may hold a password."""
    try:
        given = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        given = None
    # With an unescaped @ or / in the password, the rest of it is read as a host or a name.
    if given is None or any("@" in given.get(name, "") for name in ("host", "port", "dbname")):
        raise LicenseError(
            "The ledger's URL is malformed.",
            "Write it as postgresql://USER@HOST:PORT/DATABASE, with any password in ~/.pgpass.",
        )
    return given
