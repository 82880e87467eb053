"""What a sync and an export store, and a broker of release 0.1 that joins a sync."""

import shutil

import pytest

from semiopen.vendor_sdk.administration.administration import Administration
from semiopen.vendor_sdk.administration.journal import _Unfinished
from support.fleet import Fleet, states, used
from support.paths import TESTS

SAMPLES, RELEASE = TESTS / "vectors/administration-v1", TESTS / "vectors/release-0.1"


def home_with(store, folder):
    (folder / "keys").mkdir(parents=True)
    shutil.copy(store, folder / "keys/keystore.json").chmod(0o600)
    return Administration(folder)


def test_the_builders_pin_names_the_brokers_key(tmp_path):
    (pin,) = home_with(SAMPLES / "builder-keystore.json", tmp_path / "builder").brokers()
    broker = home_with(SAMPLES / "broker-keystore.json", tmp_path / "broker")
    assert (pin.fingerprint, pin.aliases) == (broker.init_broker(), ("https://broker.example",))


def test_an_export_brings_synced_usage(tmp_path):
    broker = Administration(tmp_path)
    *_, license_id = broker.import_keys(SAMPLES / "export.json", reopen=True).licenses
    assert used(broker)[license_id] == 42
    unfinished = _Unfinished.parse((SAMPLES / "unfinished-export.json").read_bytes(), "It")
    assert unfinished.license_ids == [license_id]


@pytest.mark.slow
def test_a_broker_that_imported_a_released_export_joins(tmp_path):
    builder = shutil.copytree(RELEASE / "home", tmp_path / "builder")
    (builder / "keys/keystore.json").chmod(0o600)
    fleet = Fleet(tmp_path, RELEASE / "package", builder)
    # The sample's export was made from a copy of its home, so this one must catch up.
    fleet.administration.export_keys(fleet.package, tmp_path / "same", air_gapped=True)
    imported = Administration(tmp_path / "broker").import_keys(RELEASE / "export.json").licenses
    broker = fleet.start(tmp_path / "broker")
    try:
        assert fleet.join(broker).licenses == len(imported) == 2
    finally:
        fleet.close()
    assert {state.moved_to for state in states(fleet.builder).values()} == {broker._home.ledger.id}
