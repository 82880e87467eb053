"""A ledger that is damaged, cannot be written, or was written by someone else."""

import contextlib
import random
import resource
import signal
import sqlite3

import pytest

import semiopen
from semiopen import KeyStore, LicenseError, Licensing
from semiopen.formats.licensing.key_release import Inquiry
from semiopen.formats.licensing.license import read_license, terms_sha256
from semiopen.formats.signing import SigningKey
from support.killing import killed_at
from support.metered import Metered, counts
from support.requests import Asker

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Licences restored")]


@pytest.fixture
def path(site):
    return site.broker_home / "ledger.sqlite3"


@pytest.mark.parametrize("kept_bytes", [0, 50, 20_000])
def test_a_cut_ledger_is_never_made_anew_and_its_hint_leads_to_a_cure(site, path, kept_bytes):
    Metered(site, site.issue()[1]).renew()
    store, expected = KeyStore(site.broker_home), counts(site.ledger)
    store.backup(site.folder / "good")
    path.write_bytes(damaged := path.read_bytes()[:kept_bytes])
    for work in (
        lambda: Licensing(site.broker_home).licenses(),
        lambda: KeyStore(site.broker_home).backup(site.folder / "bad"),
        lambda: KeyStore(site.broker_home).restore(site.folder / "good"),
    ):
        with pytest.raises(LicenseError, match=r"Move the file aside.*--keys-only"):
            work()
    assert path.read_bytes() == damaged
    assert not (site.folder / "bad").exists()
    store.backup(site.folder / "keys", keys_only=True)
    assert KeyStore(site.folder / "elsewhere").restore(site.folder / "keys") == 2
    assert KeyStore(site.broker_home).restore(site.folder / "good", keys_only=True) == 0
    path.rename(site.folder / "aside")
    KeyStore(site.broker_home).restore(site.folder / "good")
    assert counts(Licensing(site.broker_home)) == expected


def test_no_flipped_bit_in_a_licence_or_its_totals_changes_a_listing_silently(site, path):
    license_id, file = site.issue(tokens=987_654_321, lease_tokens=123_456)
    enclave = Metered(site, file)
    enclave.renew(wanted=123_456)
    enclave.renew(use=100_001)
    enclave.stop(use=70_000)
    site.ledger.revoke(license_id)

    def listing():
        states = site.ledger.licenses()
        return [(s.terms, s.spent, s.revoked_at, s.moved_at) for s in states], site.ledger.usage()

    whole, expected = path.read_bytes(), listing()
    with contextlib.closing(sqlite3.connect(path)) as database:
        pages = dict(database.execute("SELECT name, rootpage FROM sqlite_master"))
    offsets = [
        offset
        for table in ("licenses", "revisions", "enclaves")
        for offset in range((pages[table] - 1) * 4096 + 100, pages[table] * 4096)
        if whole[offset]
    ]
    chance, refused = random.Random(0), 0
    for offset in chance.sample(offsets, 300):
        flipped = bytearray(whole)
        flipped[offset] ^= 1 << chance.randrange(8)
        path.write_bytes(flipped)
        try:
            found = listing()
        except LicenseError:
            refused += 1
        else:
            assert found == expected, offset
    assert refused > 200


@pytest.mark.parametrize("claims_the_root", [False, True])
def test_whoever_writes_to_the_database_cannot_get_a_key_with_terms_of_their_own(
    either, claims_the_root
):
    license_id, file = either.issue(tee="sev-snp", measurements=["11" * 48])
    real, forger = read_license(file), SigningKey.generate()
    terms = real.terms.model_copy(update={"tees": ["simulated"], "hardware": None, "revision": 2})
    envelope = forger.sign(terms)
    if claims_the_root:
        signature = envelope.signatures[0].model_copy(update={"keyid": real.root.fingerprint})
        envelope = envelope.model_copy(update={"signatures": [signature]})
    with either.ledger._home.ledger.account(license_id) as account:
        account.add_revision(terms, envelope)
    with pytest.raises(LicenseError, match=r"changed after it was signed|is not signed by root"):
        Asker(either, file).lease()


@contextlib.contextmanager
def no_room():
    """As on a full disk, no file can grow."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_health_and_standing_fail_when_a_grant_would_and_a_listing_still_works(site):
    enclave = Metered(site, site.issue()[1])
    granter, licence = enclave.granter, enclave.license
    claims = enclave.request().request.claims
    inquiry = licence.holder.sign(
        Inquiry(nonce=claims.nonce, license_sha256=claims.license_sha256, seal_id=claims.seal_id)
    )
    with no_room():
        for work in (enclave.renew, granter.check_health, lambda: granter.standing(inquiry)):
            with pytest.raises(LicenseError, match="disk's room"):
                work()
        assert len(site.ledger.licenses()) == 1
    granter.check_health()
    assert granter.standing(inquiry).failures == []
    (site.broker_home / "keys").rename(site.folder / "aside")
    with pytest.raises(semiopen.MissingKeyError, match="has no content key"):
        granter.check_health()


def test_a_broker_whose_keys_were_moved_aside_still_refuses_the_builders_backup(either, ledger_url):
    either.issue()
    broker = KeyStore(either.broker_home, ledger=ledger_url)
    broker.backup(either.folder / "brokers")
    KeyStore(either.builder_home).backup(either.folder / "builders")
    (either.broker_home / "keys").rename(either.folder / "aside")
    with pytest.raises(semiopen.KeyStoreError, match="This home is a broker"):
        broker.restore(either.folder / "builders")
    assert not broker.catalog().roots
    assert broker.restore(either.folder / "brokers") == 2
    assert either.ledger.licenses()[0].moved_at is None


def test_a_kill_while_a_ledger_is_made_leaves_none_or_a_whole_one(tmp_path):
    step = 0
    while killed_at(step, lambda: Licensing(tmp_path / str(step))):  # noqa: B023
        assert Licensing(tmp_path / str(step)).licenses() == []
        step += 1
    assert step > 3


def change(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE revisions SET signed_terms = substr(signed_terms, 2) WHERE revision = 1",
        "UPDATE enclaves SET leases = -1",
        "UPDATE enclaves SET used = used + 1048576",
        "UPDATE offline_nonces SET nonce = 'x'",
    ],
)
def test_no_backup_is_made_that_could_not_be_restored(site, path, statement):
    license_id, file = site.issue(nonces=1)
    site.builder.renew(license_id, add_tokens=1)
    site.transfer()
    Metered(site, file).renew()
    change(path, statement)
    with pytest.raises(LicenseError, match="is damaged"):
        KeyStore(site.broker_home).backup(site.folder / "backup")


def test_a_revision_that_someone_has_slipped_in_reaches_no_backup(site, path):
    _, file = site.issue()
    terms = read_license(file).terms.model_copy(update={"issued_at": 2**31, "revision": 2})
    envelope = SigningKey.generate().sign(terms)
    change(
        path,
        f"INSERT INTO revisions VALUES ('{terms_sha256(envelope)}', '{terms.license_id}', 2, "
        f"{terms.issued_at}, x'{envelope.to_bytes().hex()}')",
    )
    with pytest.raises(LicenseError, match="have different signers"):
        KeyStore(site.broker_home).backup(site.folder / "backup")


def test_a_bill_warns_of_reports_that_do_not_add_up_and_of_unchecked_terms(site, path):
    enclave = Metered(site, site.issue()[1])
    enclave.renew()
    enclave.stop(use=600)
    change(path, "UPDATE reports SET used = 601")
    with pytest.warns(semiopen.SemiOpenWarning, match=r"600 tokens in all.*add up to 601"):
        site.ledger.usage(start="2020-01-01")
    (site.broker_home / "keys").rename(site.folder / "aside")
    with pytest.warns(semiopen.SemiOpenWarning, match="no root of this home has signed: 1"):
        site.ledger.usage()
