"""The schema of release 0.1, from which every migration starts."""

revision = "1"
down_revision = None


def upgrade() -> None:
    raise NotImplementedError("A new ledger is made from the present schema.")
