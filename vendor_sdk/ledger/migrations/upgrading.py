"""Running the migrations that a ledger lacks."""

from pathlib import Path

import sqlalchemy as sql
from alembic import command
from alembic.config import Config

from semiopen.vendor_sdk.ledger.schema import SCHEMA_VERSION, about


def upgrade(database: sql.Connection, version: int) -> None:
    config = Config(attributes={"connection": database})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.stamp(config, str(version))  # Release 0.1 kept its version in `about` alone.
    command.upgrade(config, str(SCHEMA_VERSION))
    database.execute(about.update().values(schema_version=SCHEMA_VERSION))
