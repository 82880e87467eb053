"""The runbook's recoveries, and brokers that share a database."""

import shutil

import pytest

import semiopen
from semiopen.formats.licensing.key_release import Check
from support.fleet import states, used


def lose(broker):
    broker.stop()
    shutil.rmtree(broker.folder)


def test_losing_a_broker_that_has_no_backup(fleet):
    old = fleet.start()
    (kept, path), (revoked, revoked_path) = fleet.issue(old), fleet.issue(old)
    fleet.join(old)
    fleet.use(old, path, 500)
    semiopen.Licensing(old.folder).revoke(revoked)
    fleet.sync(old)
    lose(old)

    new = fleet.start(port=old.port)
    (left_out,) = fleet.join(new, ok=False).left_out
    assert (left_out.license_id, states(new)) == (kept, {})
    fleet.sync(new, reopen=True)
    assert states(new)[kept].tokens_left == 1_000_000 - 500
    assert fleet.asker(new, revoked_path).failed_checks()
    fleet.use(new, path, 20)
    fleet.sync(new)
    assert used(fleet.builder)[kept] == 520


def test_losing_a_broker_that_has_an_older_backup(fleet):
    old = fleet.start()
    first, path = fleet.issue(old)
    fleet.join(old)
    fleet.use(old, path, 100)
    semiopen.KeyStore(old.folder).backup(backup := fleet.new_path("backup"))
    second, second_path = fleet.issue(old)
    fleet.use(old, path, 30)
    fleet.sync(old)
    lose(old)

    with pytest.warns(semiopen.SemiOpenWarning, match="Licences restored"):
        semiopen.KeyStore(old.folder).restore(backup)
    new = fleet.start(old.folder, port=old.port)
    assert new.fingerprint == old.fingerprint
    fleet.sync(new, reopen=True)
    fleet.use(new, second_path, 1)
    assert used(new) == {first: 130, second: 1}


def test_a_broker_with_another_ledger_than_before_is_sent_nothing_unasked(fleet):
    old = fleet.start()
    first, _ = fleet.issue(old)
    fleet.join(old)
    old.stop()
    for file in old.folder.glob("ledger.*"):
        file.unlink()
    new = fleet.start(old.folder, port=old.port)
    second, _ = fleet.issue(new)
    assert "and now has" in fleet.sync(new, ok=False).error.message
    assert states(fleet.builder)[second].moved_at is None
    fleet.sync(new, reopen=True)
    assert states(new).keys() == {first, second}


def test_losing_the_builder(fleet):
    broker = fleet.start()
    early, path = fleet.issue(broker)
    fleet.join(broker)
    unsent, _ = fleet.issue(broker)
    semiopen.KeyStore().backup(backup := fleet.new_path("backup"))
    late, late_path = fleet.issue(broker)
    fleet.builder.renew(early, add_tokens=7)
    fleet.sync(broker)
    fleet.use(broker, path, 40)
    fleet.use(broker, late_path, 2)
    shutil.rmtree(fleet.builder_home)

    with pytest.warns(semiopen.SemiOpenWarning, match="Licences restored"):
        semiopen.KeyStore().restore(backup)
    fleet.use_builder(fleet.builder_home)
    (result,) = fleet.administration.sync()
    assert (result.ok, result.licenses) == (True, 3)
    assert used(fleet.builder) == {early: 40, unsent: 0, late: 2}
    assert all(state.moved_at for state in states(fleet.builder).values())
    fleet.builder.renew(early, add_tokens=1)
    with pytest.raises(semiopen.LicenseError, match="still works"):
        fleet.builder.revoke(late)
    fleet.sync(broker)
    assert states(broker)[early].terms.tokens == 1_000_008
    assert fleet.asker(broker, late_path).failed_checks() == [Check.REVOCATION]


@pytest.mark.system
def test_brokers_that_share_a_database_each_get_the_keys_and_survive_its_loss(fleet, postgres):
    url = postgres.new_database()
    one, other = fleet.start(ledger=url), fleet.start(ledger=url)
    license_id, path = fleet.issue([one.url, other.url])
    assert (fleet.join(one).licenses_sent, fleet.join(other).licenses_sent) == (1, 0)
    fleet.use(one, path, 3)
    fleet.use(other, path, 4)
    assert all(result.ok for result in fleet.administration.sync())
    assert used(fleet.builder) == {license_id: 7}

    url = postgres.new_database()
    for broker in (one, other):
        broker.stop()
    one, other = (fleet.start(each.folder, port=each.port, ledger=url) for each in (one, other))
    assert not any(result.ok for result in fleet.administration.sync())
    for broker in (one, other):
        fleet.sync(broker, reopen=True)
    assert used(other) == {license_id: 7}

    with pytest.warns(semiopen.SemiOpenWarning):
        fleet.builder.retire(fleet.package)
    fleet.sync(one)
    assert fleet.asker(other, path).failed_checks() == [Check.RETIREMENT]


@pytest.mark.system
def test_a_builder_that_shares_the_database_sends_only_keys(fleet, postgres, monkeypatch):
    fleet.use_builder(fleet.builder_home, url := postgres.new_database())
    broker = fleet.start(ledger=url)
    license_id, path = fleet.issue(broker)
    result = fleet.join(broker)
    assert (result.licenses, result.licenses_sent, result.keys_sent) == (1, 0, 2)
    fleet.use(broker, path, 9)
    assert (states(fleet.builder)[license_id].moved_at, used(fleet.builder)) == (
        None,
        {license_id: 9},
    )

    with monkeypatch.context() as patch:
        patch.setenv("SEMIOPEN_LEDGER", url)
        semiopen.KeyStore().backup(backup := fleet.new_path("backup"))
    with pytest.warns(semiopen.SemiOpenWarning):
        semiopen.KeyStore(home := fleet.new_path("restored")).restore(backup)
    fleet.use_builder(home)
    fleet.issue(broker)
    assert "only a copy" in fleet.sync(broker, ok=False).error.hint


@pytest.mark.system
def test_files_leave_a_shared_databases_licences_open_there_and_nowhere_else(fleet, postgres):
    fleet.use_builder(fleet.builder_home, url := postgres.new_database())
    administration = type(fleet.administration)
    first, _ = fleet.issue("https://broker.example")
    export = fleet.administration.export_keys(fleet.package, fleet.new_path("export"))
    assert export.moved == [first]
    broker = administration(fleet.new_path("broker"), ledger=url)
    assert broker.import_keys(export.output).licenses == [first]
    second, _ = fleet.issue("https://broker.example")
    export = fleet.administration.export_keys(fleet.package, fleet.new_path("export"))
    assert (export.moved, broker.import_keys(export.output).licenses) == ([], [first, second])
    assert not any(state.moved_at for state in states(fleet.builder).values())
    with pytest.warns(semiopen.SemiOpenWarning, match="left out: 2"):
        assert not administration(fleet.new_path("other")).import_keys(export.output).licenses
