"""From the released schema to the present one."""

import contextlib
import shutil
import sqlite3

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import semiopen
from semiopen.vendor_sdk.ledger.ledger import Ledger
from semiopen.vendor_sdk.ledger.migrations import upgrading
from semiopen.vendor_sdk.ledger.schema import SCHEMA_VERSION, metadata
from support.paths import ROOT, TESTS


@pytest.fixture
def home(tmp_path):
    folder = shutil.copytree(TESTS / "vectors/release-0.1/home", tmp_path / "100% ?#home")
    (folder / "keys/keystore.json").chmod(0o600)
    return folder


def sql(home, statement):
    with contextlib.closing(sqlite3.connect(home / "ledger.sqlite3")) as database, database:
        return database.execute(statement).fetchall()


def assert_is_current(ledger):
    with ledger.reading() as books:
        context = MigrationContext.configure(books.database)
        assert compare_metadata(context, metadata) == []
        assert context.get_current_revision() == str(SCHEMA_VERSION)


def test_a_new_ledger_is_at_alembics_head(tmp_path, ledger_url):
    assert_is_current(Ledger(tmp_path, ledger_url))
    scripts = ScriptDirectory(str(ROOT / "vendor_sdk/ledger/migrations"))
    assert scripts.get_heads() == [str(SCHEMA_VERSION)]


def test_a_migrated_ledger_has_the_schema_of_a_new_one_and_every_row_that_it_had(home):
    tables = [name for (name,) in sql(home, "SELECT name FROM sqlite_master WHERE type = 'table'")]
    queries = []
    for table in set(tables) - {"about"}:
        columns = [row[1] for row in sql(home, f"PRAGMA table_info({table})") if row[1] != "answer"]
        queries.append(f"SELECT {', '.join(columns)} FROM {table} ORDER BY rowid")
    before = [sql(home, query) for query in queries]
    assert_is_current(Ledger(home))
    assert [sql(home, query.replace("envelope", "signed_terms")) for query in queries] == before
    acme, _ = semiopen.Licensing(home).usage(start="2020-01-01")
    assert (acme.used_tokens, acme.leased_tokens, acme.lost_tokens) == (10, 0, 0)


def test_an_enclave_with_no_statement_has_used_all_but_one_lease(home):
    sql(home, "UPDATE enclaves SET granted = 730, returned = NULL")
    sql(home, "UPDATE licenses SET spent = 730 WHERE spent > 0")
    acme, _ = semiopen.Licensing(home).usage()
    assert (acme.used_tokens, acme.leased_tokens + acme.lost_tokens) == (630, 100)


def test_a_migration_that_fails_at_its_end_changes_nothing(home, monkeypatch):
    before = sql(home, "SELECT * FROM sqlite_master"), sql(home, "SELECT * FROM grants")
    with monkeypatch.context() as patch:
        patch.setattr(upgrading, "about", None)
        with pytest.raises(AttributeError):
            Ledger(home)
    assert (sql(home, "SELECT * FROM sqlite_master"), sql(home, "SELECT * FROM grants")) == before
    assert_is_current(Ledger(home))


def test_a_released_broker_that_is_still_running_can_change_no_licence(home):
    """It reads a licence's state with this query before each write."""
    released = (
        "SELECT licenses.*, revisions.envelope FROM licenses JOIN revisions USING (license_id)"
    )
    assert sql(home, released)
    Ledger(home)
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        sql(home, released)


def test_a_migrated_ledger_knows_its_homes_role(home, tmp_path):
    broker = tmp_path / "broker"
    semiopen.Licensing(broker).import_keys(TESTS / "vectors/release-0.1/export.json")
    shutil.copy(home / "ledger.sqlite3", broker)
    semiopen.list_packages(broker)
    shutil.rmtree(broker / "keys")
    with pytest.raises(semiopen.KeyStoreError, match="This home is a broker"):
        semiopen.KeyStore(broker).restore(home / "keys/keystore.json")
