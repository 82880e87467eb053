"""The life of a grant key: making one, and finding the one in force."""

import time

from semiopen.formats.licensing.key_release import GrantKeyCertificate
from semiopen.formats.signing import Signer, SigningKey
from semiopen.vendor_sdk.keys.records import Catalog, GrantKeyRecord, RootRecord, StoreContents

DAY = 86_400
_NOTICE_SECONDS = 30 * DAY
_LIFE_SECONDS = 365 * DAY
_RENEWAL_SECONDS = 90 * DAY


def new_grant_key(root: Signer) -> StoreContents:
    key = SigningKey.generate()
    now = int(time.time())
    certificate = GrantKeyCertificate(
        key=key.public.der, not_before=now - DAY, not_after=now + _LIFE_SECONDS
    )
    record = GrantKeyRecord(
        root=root.public.fingerprint,
        certificate=root.sign(certificate),
        not_before=certificate.not_before,
        not_after=certificate.not_after,
    )
    name = key.public.fingerprint
    return StoreContents(
        catalog=Catalog(grant_keys={name: record}), secrets={name: key.private_der()}
    )


def new_root(root: Signer) -> StoreContents:
    """A root's public half, with its first grant key."""
    name = root.public.fingerprint
    record = RootRecord(public_key=root.public.der, created=int(time.time()))
    added = StoreContents(catalog=Catalog(signer=name, roots={name: record}))
    return added.merged(new_grant_key(root))


def newest_grant_key(catalog: Catalog, root: str) -> tuple[str | None, int]:
    """Its fingerprint and the time of its end, or None and 0."""
    ends = {
        name: key.not_after
        for name, key in catalog.grant_keys.items()
        if key.root == root
        and name not in catalog.retired
        and key.not_before <= time.time()  # A fast clock may have made one.
    }
    return max(ends.items(), key=lambda each: each[1], default=(None, 0))


def is_due_for_renewal(catalog: Catalog, root: str) -> bool:
    return newest_grant_key(catalog, root)[1] - time.time() < _RENEWAL_SECONDS


def how_to_renew(catalog: Catalog, root: str) -> str:
    """This needs no secret, so it cannot always tell a builder from a broker."""
    if root == catalog.signer or root in catalog.hsm_roots:
        return f"Run `semiopen keys rotate {root[:12]}`."
    return "On the builder, `semiopen broker sync` or `keys export` gives this broker a new one."


def notice_of_end(catalog: Catalog, root: str, end: int, now: float) -> str | None:
    if (left := end - now) >= _NOTICE_SECONDS:
        return None
    when = f"expires in {left // DAY:.0f} days" if left > 0 else "has expired"
    return f"The grant key for root {root} {when}. {how_to_renew(catalog, root)}"
