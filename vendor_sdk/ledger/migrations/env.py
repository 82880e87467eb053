"""Alembic runs this file. The transaction is the caller's, so a kill leaves the old schema."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
