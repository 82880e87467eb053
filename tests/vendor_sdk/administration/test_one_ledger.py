"""Restores and losses after which a licence could end up open in two ledgers."""

import shutil

import pytest

import semiopen
from semiopen.vendor_sdk.administration.channel import Channel
from semiopen.vendor_sdk.ledger.copying import copy_identity
from support.fleet import states, used

pytestmark = pytest.mark.filterwarnings("ignore:Licences restored")


def backup_of(fleet, home):
    semiopen.KeyStore(home).backup(backup := fleet.new_path("backup"))
    return backup


def restored(fleet, backup):
    semiopen.KeyStore(home := fleet.new_path("restored")).restore(backup)
    return home


def restart(fleet, broker, folder=None):
    return fleet.start(folder or broker.folder, port=broker.port)


def test_a_broker_with_a_copy_of_anothers_ledger_cannot_join(fleet):
    one = fleet.start()
    fleet.join(one)
    copy = fleet.start(restored(fleet, backup_of(fleet, one.folder)))
    fleet.issue([one.url, copy.url])
    assert "two databases with one id" in fleet.join(copy, ok=False).error.message
    assert [each.url for each in fleet.administration.brokers()] == [one.url]
    assert not states(copy)


@pytest.mark.slow
def test_copies_that_are_never_up_together_do_not_both_get_a_licence(fleet):
    one = fleet.start()
    fleet.join(one)
    copy = fleet.start(restored(fleet, backup_of(fleet, one.folder)))
    license_id, _ = fleet.issue([one.url, copy.url])
    one.stop()
    assert fleet.join(copy).licenses_sent == 1, "one of several brokers may be down"
    copy.stop()
    one = restart(fleet, one)
    assert "does not answer" in fleet.sync(one, ok=False).left_out[0].reason
    copy = restart(fleet, copy)
    with pytest.raises(semiopen.LicenseError, match="still works"):
        fleet.builder.revoke(license_id)
    assert all("one id" in result.error.message for result in fleet.administration.sync())
    assert not states(one)
    assert states(copy)[license_id].revoked_at, "a revocation goes even so"


def test_a_builder_with_a_copy_of_the_brokers_ledger_does_not_share_it(fleet):
    broker = fleet.start()
    with broker._home.ledger.reading() as theirs, fleet.builder._home.ledger.transaction() as ours:
        copy_identity(theirs.database, ours.database)  # As a restore does. Neither has a licence.
    assert "is another database" in fleet.join(broker, ok=False).error.message


@pytest.mark.slow
def test_reopen_takes_nothing_from_a_ledger_that_another_broker_may_still_have(fleet):
    one = fleet.start()
    other = fleet.start(one.folder)
    fleet.issue([one.url, other.url])
    fleet.join(one)
    fleet.join(other)
    other.stop()
    pins = (store := fleet.builder_home / "keys/keystore.json").read_bytes()
    empty = restart(fleet, other, fleet.new_path("empty"))
    assert f"ledger of {one.url}" in fleet.join(empty, reopen=True, ok=False).left_out[0].reason
    store.write_bytes(pins)
    one.stop()
    assert "does not answer" in fleet.join(empty, reopen=True, ok=False).left_out[0].reason
    assert not states(empty)
    fleet.administration.forget_broker(one.url)
    assert fleet.sync(empty, reopen=True).licenses_sent == 1


@pytest.mark.slow
def test_a_restored_builder_asks_each_named_broker_before_it_moves_a_licence(fleet):
    first, holder = sorted([fleet.start(), fleet.start()], key=lambda broker: broker.url)
    fleet.join(first)
    fleet.join(holder)
    license_id, _ = fleet.issue([first.url, holder.url])
    backup = backup_of(fleet, fleet.builder_home)
    fleet.sync(holder)
    fleet.use_builder(restored(fleet, backup))
    holder.stop()
    assert "does not answer" in fleet.sync(first, ok=False).left_out[0].reason
    holder = restart(fleet, holder)
    refused, taken = fleet.administration.sync()
    assert f"ledger of {holder.url}" in refused.left_out[0].reason
    assert (taken.ok, states(first)) == (True, {})
    assert states(fleet.builder)[license_id].moved_to == holder._home.ledger.id


@pytest.mark.slow
def test_a_restored_builder_asks_a_broker_that_the_licence_no_longer_names(fleet):
    holder, new = fleet.start(), fleet.start()
    fleet.join(holder)
    fleet.join(new)
    license_id, _ = fleet.issue(holder)
    backup = backup_of(fleet, fleet.builder_home)
    fleet.sync(holder)
    fleet.use_builder(restored(fleet, backup))
    fleet.builder.renew(license_id, broker=new.url, output=fleet.new_path("renewed"))
    assert f"ledger of {holder.url}" in fleet.sync(new, ok=False).left_out[0].reason
    assert not states(new)


@pytest.mark.slow
def test_a_second_reopen_brings_what_the_first_left_out(fleet):
    one = fleet.start()
    other = fleet.start(one.folder)
    license_id, _ = fleet.issue(other)
    for broker in (one, other):
        fleet.join(broker)
    for broker in (one, other):
        broker.stop()
    new = restart(fleet, one, fleet.new_path("empty"))
    assert "forget it" in fleet.join(new, reopen=True, ok=False).left_out[0].reason
    fleet.administration.forget_broker(other.url)
    assert "--reopen" in fleet.sync(new, ok=False).left_out[0].reason
    fleet.sync(new, reopen=True)
    assert list(states(new)) == [license_id]


def test_a_licence_that_two_ledgers_hold_is_called_so(fleet):
    one, other = fleet.start(), fleet.start()
    fleet.issue([one.url, other.url])
    export = fleet.administration.export_keys(fleet.package, fleet.new_path("export"))
    for broker in (one, other):
        broker.administration.import_keys(export.output)
    fleet.join(one)
    assert "open in both" in fleet.join(other, ok=False).left_out[0].reason


def test_a_broker_that_was_rolled_back_gets_its_usage_back_unasked(fleet):
    old = fleet.start()
    license_id, path = fleet.issue(old)
    fleet.join(old)
    backup = backup_of(fleet, old.folder)
    fleet.use(old, path, 500)
    fleet.sync(old)
    old.stop()
    shutil.rmtree(old.folder)
    new = restart(fleet, old, restored(fleet, backup))
    fleet.use(new, path, 500)  # The totals are now equal, though each side lacks some use.
    assert [fleet.sync(new).licenses_sent for _ in range(2)] == [1, 0]
    assert used(new) == used(fleet.builder) == {license_id: 1000}


def test_every_revocation_goes_before_any_broker_is_asked_for_usage(fleet, monkeypatch):
    first, last = sorted([fleet.start(), fleet.start()], key=lambda broker: broker.url)
    fleet.join(first)
    fleet.join(last)
    fleet.issue(first)
    license_id, _ = fleet.issue(last)
    fleet.administration.sync()
    with pytest.raises(semiopen.LicenseError, match="still works"):
        fleet.builder.revoke(license_id)
    ask, was_revoked = Channel.ask, []

    def watching(channel, root, ledger, task):
        if task.fetches:
            was_revoked.append(states(last)[license_id].revoked_at is not None)
        return ask(channel, root, ledger, task)

    monkeypatch.setattr(Channel, "ask", watching)
    fleet.administration.sync()
    assert was_revoked == [True, True]
