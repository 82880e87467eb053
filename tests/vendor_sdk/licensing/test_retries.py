"""Issuing and renewing through kills, failures, retries and races."""

import errno
import itertools
import os
import subprocess
import threading
import time
import warnings

import pytest

import semiopen
from semiopen.formats.licensing.license import read_license
from semiopen.formats.signing import SigningKey
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.licensing import license_files
from support.deployment import SIMULATED
from support.killing import killed_at
from support.processes import SEMIOPEN, cli_json
from support.requests import Asker

DAY = 86_400
BOTH = {"expires": "30d", "add_tokens": 500}


def added(office, first):
    (state,) = office.ledger.licenses()
    return (state.terms.expires - first.expires) / DAY, state.terms.tokens - first.tokens


def while_signing(monkeypatch, work):
    """`work` runs during the root's next signature, as it might while an HSM waits for a PIN."""
    signing_root, pending = Keyring.signing_root, [work]

    class Slow:
        def __init__(self, root):
            self.public, self._root = root.public, root

        def sign(self, document):
            if pending:
                pending.pop()()
            return self._root.sign(document)

    monkeypatch.setattr(
        Keyring, "signing_root", lambda *given: (Slow(signing_root(*given)[0]), False)
    )


def test_a_retry_adds_nothing_and_still_writes_its_file(office):
    first, path = office.issue(), office.new_path()
    renewed = office.ledger.renew("Acme", **BOTH).terms
    for _ in range(2):  # The second time, the file is there already.
        with pytest.warns(semiopen.SemiOpenWarning, match="Give --again"):
            assert office.ledger.renew("Acme", path, **BOTH).terms == renewed
        assert read_license(path).terms == renewed
    with pytest.raises(semiopen.LicenseError, match="exists"):
        office.ledger.renew("Acme", office.folder / "license-0.json", **BOTH)
    with pytest.warns(semiopen.SemiOpenWarning, match="Give --again"):
        assert office.ledger.renew("Acme", **BOTH, lease_tokens=3).terms.lease_tokens == 3
    assert added(office, first) == (30, 500)


def test_a_span_counts_once_past_other_renewals_and_a_top_up_alone_always_adds(office):
    first = office.issue()
    with warnings.catch_warnings(action="ignore"):
        for change in [{"expires": "30d"}, {"add_tokens": "1k"}] * 2:
            office.ledger.renew("Acme", **change)
    assert added(office, first) == (30, 2000)


def test_a_renewal_of_an_expired_licence_is_recognised_too(office, monkeypatch):
    first = office.issue()
    monkeypatch.setattr(time, "time", lambda: first.expires + 10 * DAY)
    office.ledger.renew("Acme", expires="30d")
    monkeypatch.setattr(time, "time", lambda: first.expires + 10 * DAY + 60)
    with pytest.warns(semiopen.SemiOpenWarning, match="Give --again"):
        office.ledger.renew("Acme", expires="30d")
    assert added(office, first) == (40, 0)


@pytest.mark.filterwarnings("error::semiopen.SemiOpenWarning")
def test_a_deliberate_second_renewal_still_adds(office, monkeypatch):
    first, program, now = office.issue(), office.ledger, time.time()
    program.renew("Acme", **BOTH)
    program.renew("Acme", **BOTH)
    office.ledger.renew("Acme", **BOTH, again=True)
    office.ledger.renew("Acme", expires="30d", add_tokens=501)
    monkeypatch.setattr(time, "time", lambda: now + 3700)
    office.ledger.renew("Acme", **BOTH)
    assert added(office, first) == (150, 2501)
    for minutes in range(100, 340, 59):
        monkeypatch.setattr(time, "time", lambda minutes=minutes: now + 60 * minutes)
        last = office.ledger.renew("Acme", expires="1h").terms
    assert last.expires - first.expires == 150 * DAY + 5 * 3600


@pytest.mark.parametrize(
    "failing", ["tempfile.TemporaryFile", f"{license_files.__name__}.write_private"]
)
def test_a_file_that_cannot_be_written_costs_no_second_renewal(office, monkeypatch, failing):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    first, program, path = office.issue(), office.ledger, office.new_path()
    with monkeypatch.context() as patch:
        patch.setattr(failing, full)
        with pytest.raises(semiopen.LicenseError, match="No space left") as failure:
            program.renew("Acme", path, **BOTH)
    assert (added(office, first) == (0, 0)) == ("Nothing was changed" in str(failure.value))
    with warnings.catch_warnings(action="ignore"):
        assert program.renew("Acme", path, **BOTH).terms == read_license(path).terms
    assert added(office, first) == (30, 500)
    program.renew("Acme", **BOTH)
    assert added(office, first) == (60, 1000)


def signed_files(folder):
    """Hidden ones too."""
    files = [path for path in folder.iterdir() if path.is_file() and path.stat().st_size]
    return [read_license(path).terms for path in files]


@pytest.mark.slow
def test_a_killed_issue_leaves_no_file_without_an_entry_or_entry_without_a_file(office):
    undelivered = 0
    for step in itertools.count():
        (folder := office.folder / str(step)).mkdir()
        name, path = f"Customer {step}", folder / "license.json"
        was_killed = killed_at(step, lambda name=name, path=path: office.issue(name, path))
        entered = [each.terms for each in office.ledger.licenses() if each.terms.customer == name]
        assert all(terms in entered for terms in signed_files(folder))
        if entered and not path.exists():
            undelivered += 1
            office.ledger.renew(name, path)
            assert Asker(office, path).failed_checks(nonce=read_license(path).nonces[0]) == []
        if not was_killed:
            break
    assert undelivered


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Give --again")
def test_a_killed_renewal_counts_once_when_it_is_repeated(office):
    outcomes = set()
    for step in itertools.count():
        (folder := office.folder / str(step)).mkdir()
        first, path = office.issue(f"Customer {step}"), folder / "license.json"

        def renew(first=first, path=path):
            return office.ledger.renew(first.license_id, path, **BOTH).terms

        was_killed = killed_at(step, renew)
        entered = office.ledger.licenses()[-1].terms
        assert all(terms == entered for terms in signed_files(folder))
        outcomes.add((was_killed, entered == first))
        terms = renew()
        assert (terms.expires, terms.tokens) == (first.expires + 30 * DAY, first.tokens + 500)
        assert read_license(path).terms == terms
        if not was_killed:
            break
    assert outcomes == {(True, True), (True, False), (False, False)}


def test_the_ledger_stays_open_while_the_root_signs(office, monkeypatch):
    first = office.issue()
    while_signing(monkeypatch, lambda: office.ledger.renew("Acme", add_tokens=7))
    assert office.ledger.renew("Acme", **BOTH).terms.revision == 3
    assert added(office, first) == (30, 507)

    path = office.new_path()
    while_signing(monkeypatch, lambda: office.ledger.revoke("Acme"))
    with pytest.raises(semiopen.LicenseError, match="is revoked"):
        office.ledger.renew("Acme", path, add_tokens=1)
    assert (added(office, first), path.exists()) == ((30, 507), False)

    other = office.issue("Bolt").license_id
    while_signing(monkeypatch, lambda: office.ledger.revoke(other))
    office.issue("Core")
    statuses = [state.status(time.time()) for state in office.ledger.licenses()]
    assert statuses == ["revoked", "revoked", "active"]


def test_a_programs_threads_lose_no_top_up(office):
    first, program = office.issue(), office.ledger
    threads = [
        threading.Thread(target=program.renew, args=["Acme"], kwargs={"add_tokens": 1})
        for _ in range(6)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert added(office, first) == (0, 6)


def test_terms_that_another_key_signed_are_never_signed_again(office):
    terms = office.issue()
    forged = terms.model_copy(update={"revision": 2, "tokens": 10**9})
    with office.ledger._ledger.account(terms.license_id) as account:
        account.add_revision(forged, SigningKey.generate().sign(forged))
    path = office.new_path()
    with pytest.raises(semiopen.LicenseError, match="not signed by root"):
        office.ledger.renew("Acme", path, expires="1d")
    with pytest.raises(semiopen.LicenseError, match="not signed by root"):
        office.ledger.issue(office.package, path, like="Acme", **SIMULATED)
    assert not path.exists()


def test_the_ledger_learns_the_homes_role_and_a_retirement(office):
    terms = office.issue()
    with pytest.warns(semiopen.SemiOpenWarning, match="no licence for another seal"):
        office.ledger.retire(office.package)
    with office.ledger._ledger.reading() as books:
        assert books.roles(semiopen.KeyStore(office.home).catalog().signer) == {"builder"}
        assert books.is_retired(terms.seal_ids[0])


@pytest.mark.system
def test_commands_at_once_on_postgresql_count_each_renewal_once(office, postgres):
    url = postgres.new_database()

    def license(*words):
        return cli_json("license", *words, "--ledger", url, home=office.home)

    terms = ("--customer", "Acme", "--expires", "30d", "--tokens", 1000, "--tee", "simulated")
    license("issue", office.package, "-o", office.new_path(), *terms, "--disclose-weights")
    command = [*SEMIOPEN, "license", "renew", "acme", "--ledger", url]
    command += ["--expires", "1d", "--add-tokens"]
    environment = os.environ | {"SEMIOPEN_HOME": str(office.home)}
    running = [subprocess.Popen([*command, n], env=environment) for n in ("1", "10", "10", "100")]
    assert [each.wait(120) for each in running] == [0] * 4
    assert license("revoke", "Acme")["tokens"] == 1111
    assert license("grants", "Acme") == {"grants": []}
    assert [each["status"] for each in license("list")["licenses"]] == ["revoked"]
    assert semiopen.Licensing(office.home, ledger="home").licenses() == []
