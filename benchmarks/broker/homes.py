"""A home with one real package and licence, and filling it as years of use would."""

import os
import secrets
import time

import sqlalchemy as sql

from semiopen.formats.signing import SigningKey
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.records import Catalog, HolderRecord, StoreContents
from semiopen.vendor_sdk.ledger import schema
from semiopen.vendor_sdk.ledger.accounts import Account
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.usage_records import AccountUsage, EnclaveUsage, Report

LAYERS = 32  # A seal's record has a digest for each.


def fill(home: Home, licenses: int, seals: int, grants: int, grants_each: int) -> None:
    """Up to these totals. The home has had one real grant, which the others are modelled on.

    Licences are really signed. The log is written in bulk, with random ids, since that many real
    requests would take most of an hour.
    """
    (seal,) = home.keyring.catalog().seals.values()
    root, _ = home.keyring.signing_root(seal.root)
    more_seals = {
        seal_id: seal.model_copy(
            update={
                "seal_id": seal_id,
                "layer_sha256": [secrets.token_hex(32) for _ in range(LAYERS)],
            }
        )
        for seal_id in (secrets.token_hex(16) for _ in range(seals - 1))
    }
    holders = {secrets.token_hex(16): SigningKey.generate() for _ in range(licenses - 1)}
    catalog = Catalog(
        seals=more_seals, holders=dict.fromkeys(holders, HolderRecord(package_id=seal.package_id))
    )
    keys = {name: key.private_der() for name, key in holders.items()}
    keys |= {seal_id: os.urandom(32) for seal_id in more_seals}
    home.keyring.merge(StoreContents(catalog=catalog, secrets=keys))
    with home.ledger.transaction() as books:
        (first,) = books.licenses()
        for number, (license_id, holder) in enumerate(holders.items()):
            fields = {"customer": f"Customer {number}", "holder_key": holder.public.der}
            terms = first.terms.model_copy(update=fields | {"license_id": license_id})
            books.account(license_id).open(terms.package_id)
            books.account(license_id).add_revision(terms, root.sign(terms))
        answer = books.database.execute(sql.select(schema.answers.c.answer)).scalar_one()
        for account in books.accounts():
            _add_history(books, account, grants // licenses // grants_each, grants_each, answer)


def _add_history(books: Books, account: Account, count: int, leases: int, answer: bytes) -> None:
    """Enclaves that each renewed every half hour, on hardware."""
    now, enclaves, reports, log, answers = int(time.time()), [], [], [], []
    measurement, chip_id = secrets.token_hex(48), secrets.token_hex(64)
    for _ in range(count):
        key, used = SigningKey.generate().public, 0
        owner = {"license_id": account.license_id, "enclave": key.fingerprint}
        for lease in range(1, leases + 1):
            when, tokens = now - 1800 * (leases - lease), 1 + secrets.randbelow(10**6)
            used += tokens
            reports.append(
                Report(enclave=key.fingerprint, is_statement=False, reported_at=when, used=used)
            )
            asked = owner | {"request_sha256": secrets.token_hex(32)}
            log.append(
                asked
                | {"nonce": secrets.token_hex(16), "lease": lease, "tokens": tokens}
                | {"seconds": 3600, "issued_at": when, "tee": "sev-snp"}
                | {"measurement": measurement, "chip_id": chip_id}
            )
        answers.append(asked | {"useless_at": now + 3660, "answer": answer})
        enclaves.append(
            EnclaveUsage(
                enclave=key.fingerprint,
                key=key.der,
                leases=leases,
                granted=used,
                returned=None,
                used=used,
                ends_at=now + 3600,
                changed_at=now,
            )
        )
    account.merge_usage(AccountUsage(enclaves=enclaves, reports=reports))
    books.database.execute(schema.grants.insert(), log)
    books.database.execute(schema.answers.insert(), answers)
