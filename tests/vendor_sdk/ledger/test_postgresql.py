"""What only a ledger in PostgreSQL does, and moving one there and back."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import sqlalchemy

import semiopen
from semiopen import KeyStore, LicenseError, Licensing, move_ledger
from support.deployment import free_port
from support.metered import Metered, counts
from support.paths import TESTS
from support.processes import cli, cli_json
from support.requests import granter_of

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore:Licences restored")]


def everything(home, url=None):
    ledger = Licensing(home, ledger=url)
    listing = semiopen.list_packages(home, ledger=url)
    return listing, ledger.grants(), ledger.usage(start="2020-01-01"), ledger._home.ledger.id


@pytest.fixture
def enclave(site):
    enclave = Metered(site, site.issue(tokens="5T", lease_tokens="1T")[1])
    enclave.renew(wanted=10**12)
    enclave.renew(use=10**10)  # Past 32 bits.
    return enclave


def test_a_ledger_moves_there_and_back_whole_and_is_open_in_one_place(site, enclave, postgres):
    home, url = site.broker_home, postgres.new_database()
    pending = enclave.request().request
    answer, before = enclave.granter.decide(pending), everything(home)
    assert cli_json("ledger", "move", url, home=home) == {"licenses": 1}
    assert everything(home, url) == before
    with pytest.raises(LicenseError, match=f"has moved to postgresql://127.0.0.1:{postgres.port}"):
        enclave.renew()
    assert "SEMIOPEN_LEDGER" in cli("license", "list", home=home, check=False).stderr
    enclave.granter = granter_of(Licensing(home, ledger=url))
    assert enclave.granter.decide(pending) == answer
    enclave.renew(use=5)
    assert move_ledger(url, home=home) == 1
    there = everything(home, url)
    assert move_ledger("home", home=home, ledger=url) == 1
    assert everything(home) == there != before
    with pytest.raises(LicenseError, match="has moved to"):
        enclave.renew()


def test_the_released_ledger_moves_with_the_variable_set_already(postgres, tmp_path, monkeypatch):
    home = shutil.copytree(TESTS / "vectors/release-0.1/home", tmp_path / "home")
    (home / "keys/keystore.json").chmod(0o600)
    before = everything(shutil.copytree(home, tmp_path / "twin"))
    monkeypatch.setenv("SEMIOPEN_LEDGER", url := postgres.new_database())
    assert move_ledger(url, home=home) == 2
    assert everything(home) == before


def test_a_move_that_is_cut_at_any_commit_opens_no_second_ledger_and_can_be_repeated(
    site, enclave, postgres, tmp_path
):
    before = everything(site.broker_home)
    for cut in itertools.count():
        home, url = shutil.copytree(site.broker_home, tmp_path / str(cut)), postgres.new_database()
        commits = itertools.count()

        def crash(_, commits=commits, cut=cut):
            if next(commits) == cut:
                raise KeyboardInterrupt

        sqlalchemy.event.listen(sqlalchemy.Engine, "commit", crash)
        try:
            move_ledger(url, home=home)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sqlalchemy.event.remove(sqlalchemy.Engine, "commit", crash)
        assert sum(holds_licences(home, place) for place in (None, url)) <= 1
        assert move_ledger(url, home=home) == 1
        assert everything(home, url) == before
        assert not holds_licences(home, None)
    assert cut > 6


def holds_licences(home, url):
    try:
        return bool(Licensing(home, ledger=url).licenses())
    except LicenseError:
        return False


def test_a_move_overwrites_no_other_ledger(site, enclave, postgres, tmp_path):
    taken, before = postgres.new_database(), everything(site.broker_home)
    move_ledger(taken, home=site.builder_home)
    for destination, home, ledger, cause in (
        (taken, site.broker_home, None, "holds another ledger"),
        ("home", site.broker_home, None, "already holds this ledger"),
        (taken.replace("postgresql", "postgres"), site.builder_home, taken, "already holds"),
        (postgres.new_database(), site.builder_home, None, "has already moved"),
        (taken, tmp_path / "none", None, "There is no ledger"),
    ):
        with pytest.raises(LicenseError, match=cause):
            move_ledger(destination, home=home, ledger=ledger)
    assert everything(site.broker_home) == before


def test_a_backup_goes_from_either_kind_of_database_to_the_other(site, enclave, postgres, tmp_path):
    url, before = postgres.new_database(), everything(site.broker_home)
    KeyStore(site.broker_home).backup(tmp_path / "of-the-file")
    KeyStore(tmp_path / "second", ledger=url).restore(tmp_path / "of-the-file")
    assert everything(tmp_path / "second", url) == before
    cli("keys", "backup", tmp_path / "of-the-server", "--ledger", url, home=tmp_path / "second")
    assert not (tmp_path / "second/ledger.sqlite3").exists()
    KeyStore(tmp_path / "third").restore(tmp_path / "of-the-server")
    assert everything(tmp_path / "third") == before


def test_a_broker_outlasts_a_crash_of_a_server_that_is_set_not_to_wait_for_its_disk(site, postgres):
    url = postgres.new_database()
    alter(postgres, url, "synchronous_commit = off", "default_transaction_isolation = serializable")
    site.ledger = Licensing(site.broker_home, ledger=url)
    enclave = Metered(site, site.issue()[1])
    enclave.renew()
    enclave.renew(use=5000)
    postgres.stop("immediate")
    try:
        for work in (enclave.granter.check_health, enclave.renew):
            with pytest.raises(LicenseError, match="that the server is running"):
                work()
    finally:
        postgres.start()
    assert counts(site.ledger)[:2] == (5000, 10_000)
    enclave.granter.check_health()


def alter(postgres, url, *settings):
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as connection:
        for setting in settings:
            connection.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")


def test_a_read_only_database_lists_but_is_not_healthy(site, enclave, postgres):
    move_ledger(url := postgres.new_database(), home=site.broker_home)
    alter(postgres, url, "default_transaction_read_only = on")
    standby = Licensing(site.broker_home, ledger=url)
    assert counts(standby)[0] == 10**10
    with pytest.raises(LicenseError, match="read-only"):
        granter_of(standby).check_health()


def test_brokers_that_start_together_make_one_ledger(postgres, tmp_path):
    url = postgres.new_database()
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: Licensing(tmp_path, ledger=url)._home.ledger.id, range(8)))
    assert len(ids) == 1


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/books", "that the server is running"),
        ("postgresql://127.0.0.1:{port}/books?password=hunter2", "that the server is running"),
        ("postgresql://me:a@hunter2@127.0.0.1:{port}/books", "malformed"),
        ("postgresql://me:hunter2/a@127.0.0.1:{port}/books", "malformed"),
        ("postgresql://me:hunter2%zz@127.0.0.1:{port}/books", "malformed"),
        ("mysql://me:hunter2@127.0.0.1:{port}/books", "does not start with postgresql://"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, cause):
    error = cli("license", "list", "--ledger", url.format(port=free_port()), check=False).stderr
    assert cause in error
    assert "hunter2" not in error


@pytest.mark.parametrize("has_empty_file", [False, True])
def test_a_job_that_lacks_the_url_neither_backs_up_nor_bills_nothing(
    site, postgres, tmp_path, has_empty_file
):
    if not has_empty_file:
        (site.broker_home / "ledger.sqlite3").unlink()
    site.ledger = Licensing(site.broker_home, ledger=postgres.new_database())
    site.issue()
    for work in (
        lambda: KeyStore(site.broker_home).backup(tmp_path / "backup"),
        lambda: Licensing(site.broker_home).usage(),
    ):
        with pytest.raises(LicenseError, match="has been using the ledger at postgresql://127"):
            work()
    assert Licensing(site.broker_home, ledger="home").usage() == []
    assert Licensing(site.broker_home).usage() == []
