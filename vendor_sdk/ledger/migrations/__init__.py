"""Bringing a ledger of an earlier release up to the present schema, with Alembic."""
