"""Exports and imports that fail, or that take only some licences."""

import base64
import itertools
import json
import shutil
import warnings

import pytest
from filelock import FileLock

import semiopen
from semiopen.vendor_sdk.administration import journal
from semiopen.vendor_sdk.administration.administration import Administration
from semiopen.vendor_sdk.home.home import Home
from support.fleet import states
from support.killing import killed_at
from support.processes import cli, cli_json

URL = "https://broker.example"


def test_an_export_that_cannot_be_written_moves_nothing(fleet):
    license_id, _ = fleet.issue(URL)
    with pytest.raises(semiopen.KeyStoreError, match=r"cannot be written.*No licence was moved"):
        fleet.administration.export_keys(fleet.package, "/proc/export.json")  # Even for root.
    assert states(fleet.builder)[license_id].moved_at is None
    export = fleet.administration.export_keys(fleet.package, fleet.new_path("export"))
    assert Administration(fleet.new_path("broker")).import_keys(export.output).licenses == [
        license_id
    ]


def test_a_plain_export_stays_in_the_versions_that_release_0_1_reads(fleet):
    fleet.issue(URL)
    output = fleet.administration.export_keys(fleet.package, fleet.new_path("export")).output
    export = json.loads(output.read_text())
    accounts = json.loads(base64.b64decode(export["accounts"]["payload"]))
    assert (export["format_version"], accounts["format_version"]) == (1, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Licences left out")
def test_after_a_kill_at_any_step_the_retry_loses_nothing_and_opens_nothing_twice(fleet):
    license_id, _ = fleet.issue(URL)
    was_stranded = set()
    for step in itertools.count():
        home = shutil.copytree(fleet.builder_home, fleet.new_path("builder"))
        (folder := fleet.new_path("exports")).mkdir()

        def export(name, home=home, folder=folder):
            return Administration(home).export_keys(fleet.package, folder / name)

        was_killed = killed_at(step, lambda export=export: export("first"))
        is_moved = states(semiopen.Licensing(home))[license_id].moved_at is not None
        assert is_moved or not (folder / "first").exists()
        was_stranded.add(is_moved and not (folder / "first").exists())
        export("retry")
        files = sorted(folder.iterdir())
        assert {file.name for file in files} <= {"first", "retry"}, "no hidden copy of the keys"
        taken = [Administration(fleet.new_path("broker")).import_keys(f).licenses for f in files]
        assert taken == [[license_id], []][: len(files)]
        if not was_killed:
            break
    assert True in was_stranded, "some kill came between the move and the file"


def test_only_its_own_ledger_ends_an_export_that_was_cut_short(fleet, monkeypatch):
    license_id, _ = fleet.issue(URL)
    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "publish", lambda *_: None)
        patch.setattr(journal.Journal, "close", lambda _: [])
        fleet.administration.export_keys(fleet.package, fleet.new_path("export"))
    other = Home(fleet.builder_home)
    other.ledger = Home(fleet.new_path("other")).ledger
    with pytest.warns(semiopen.SemiOpenWarning, match="cut short"), journal.moving_licenses(other):
        assert states(fleet.builder)[license_id].moved_at
    export = fleet.administration.export_keys(fleet.package, fleet.new_path("export"))
    assert export.moved == [license_id]
    assert not [*fleet.folder.glob(".export-*"), *fleet.builder_home.glob("unfinished-*")]


def test_an_export_says_that_it_waits_for_a_sync(fleet, monkeypatch):
    monkeypatch.setattr(journal, "_QUIET_SECONDS", 0)
    said = []
    with FileLock(fleet.builder_home / "moving.lock") as lock, warnings.catch_warnings():
        warnings.simplefilter("always", semiopen.SemiOpenWarning)
        warnings.showwarning = lambda message, *_: (said.append(str(message)), lock.release())
        fleet.administration.export_keys(fleet.package, fleet.new_path("export"))
    assert said == [f"Waiting for another sync or export in {fleet.builder_home} to end."]


def test_air_gapped_licences_move_only_when_asked_and_then_keep_travelling(fleet):
    (online, _), (air_gapped, path) = fleet.issue(URL), fleet.issue(None)
    with pytest.warns(semiopen.SemiOpenWarning, match="stay here: 1.*--air-gapped"):
        export = fleet.administration.export_keys(fleet.package, fleet.new_path("export"))
    assert (export.licenses, export.kept) == ([online], [air_gapped])
    assert fleet.asker(fleet.builder, path).failed_checks() == []
    export = fleet.administration.export_keys(fleet.package, fleet.new_path("x"), air_gapped=True)
    assert export.moved == [air_gapped]
    export = fleet.administration.export_keys(fleet.package, fleet.new_path("export"))
    assert (export.licenses, export.moved, export.kept) == ([online, air_gapped], [], [])


@pytest.mark.slow
def test_an_import_that_leaves_licences_out_fails_and_names_them(fleet):
    first, _ = fleet.issue(URL, customer="Early Ltd")
    assert cli_json("keys", "export", fleet.package, "-o", fleet.new_path("x"))["moved"] == [first]
    second, _ = fleet.issue(URL)
    cli("keys", "export", fleet.package, "-o", file := fleet.new_path("export"))
    broker = fleet.new_path("broker")
    failed = cli("keys", "import", file, "--json", home=broker, check=False)
    result = json.loads(failed.stdout)
    assert (result["ok"], result["licenses"]) == (False, [second])
    assert f"Early Ltd's licence {first[:8]} was left out" in failed.stderr
    assert cli("keys", "import", file, "--reopen", home=broker).stdout == "Licences imported: 2\n"
