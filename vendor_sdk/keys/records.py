"""What the key store holds, and the rule that it only ever grows."""

import enum
import hashlib
import json
from typing import Annotated, Self, TypeVar

from pydantic import Field, StringConstraints

from semiopen.formats.documents import Base64, Count, Label, RandomId, Record, Sha256, since
from semiopen.formats.errors import KeyStoreError
from semiopen.formats.package.manifest import Audit
from semiopen.formats.signing import Envelope
from semiopen.vendor_sdk.keys.broker_records import BrokerKeyRecord
from semiopen.vendor_sdk.keys.mark_records import MarkRecord

_V = TypeVar("_V")


class Role(enum.StrEnum):
    """What a home is for one root. It may be a builder for one, and a broker for another."""

    BUILDER = "builder"  # It can sign with the root, which is in its store or in an HSM.
    BROKER = "broker"  # It has no more than the root's public half.


class RootRecord(Record):
    public_key: Base64
    created: Count


class HsmRecord(Record):
    """Where a root's private half is. The URI has no query, and so names no module and no PIN."""

    uri: Annotated[str, StringConstraints(pattern=r"^pkcs11:[A-Za-z0-9%=;._~-]*$")]


class GrantKeyRecord(Record):
    root: Sha256
    certificate: Envelope
    not_before: Count
    not_after: Count


class SealRecord(Record):
    seal_id: RandomId
    package_id: RandomId
    name: Label
    version: Label
    root: Sha256
    manifest_sha256: Sha256
    source_sha256: Sha256
    layer_sha256: list[Sha256]  # Of every layer's weights, open ones too, from the bottom.
    sealed_layers: Count
    created: Count
    rekeyed_from: RandomId | None = None
    audit: Audit | None = None
    base_sha256: Sha256 | None = since(2, None)  # Of the model into which an adapter was merged.

    def is_kin(self, source_sha256: str, base_sha256: str | None) -> bool:
        """Whether an adapter joins these weights to the others, so each gives the other away."""
        if base_sha256 is None:
            return self.base_sha256 == source_sha256
        return base_sha256 in (self.source_sha256, self.base_sha256)


class UnfinishedSeal(Record):
    seal: SealRecord
    staging: Base64 | None  # The path of its package's hidden folder, until that is given up.

    @property
    def listing(self) -> "StoreContents":
        """What makes it a seal like any other."""
        return StoreContents(catalog=Catalog(seals={self.seal.seal_id: self.seal}))


class HolderRecord(Record):
    """A licence's holder key, kept so that a renewal can write the customer a fresh file."""

    package_id: RandomId


class Catalog(Record):
    """All that is not secret. Keys are listed by fingerprint, seal id or licence id."""

    signer: Sha256 | None = None  # The root that `pack` uses by default.
    roots: dict[Sha256, RootRecord] = Field(default_factory=dict)
    grant_keys: dict[Sha256, GrantKeyRecord] = Field(default_factory=dict)
    seals: dict[RandomId, SealRecord] = Field(default_factory=dict)
    holders: dict[RandomId, HolderRecord] = Field(default_factory=dict)
    hsm_roots: dict[Sha256, HsmRecord] = since(2, {})
    unfinished: dict[RandomId, UnfinishedSeal] = since(2, {})
    broker_keys: dict[Sha256, BrokerKeyRecord] = since(2, {})
    marks: dict[RandomId, MarkRecord] = since(2, {})  # By the seal id of the marked copy.
    # When each seal or grant key was taken out of use. Its secret is kept.
    retired: dict[RandomId | Sha256, Count] = Field(default_factory=dict)


class StoreContents(Record):
    catalog: Catalog = Catalog()
    secrets: dict[str, Base64] = Field(default_factory=dict, repr=False)  # By the same names.

    @property
    def checksum(self) -> str:
        """Shows up damage at once, not when a key is next needed.

        Fields at their defaults are left out, so that a release can add one.
        """
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return hashlib.sha256(
            json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
        ).hexdigest()

    @property
    def key_count(self) -> int:
        return len(self.secrets) + len(self.catalog.hsm_roots)

    def role(self, root: str) -> Role:
        is_held = root in self.secrets or root in self.catalog.hsm_roots
        return Role.BUILDER if is_held else Role.BROKER

    def with_root_in_hsm(self, root: str, uri: str) -> Self:
        """The one way in which a secret leaves the store, once the HSM has signed with it."""
        in_hsm = self.catalog.hsm_roots | {root: HsmRecord(uri=uri)}
        return type(self)(
            catalog=self.catalog.model_copy(update={"hsm_roots": in_hsm}),
            secrets={name: secret for name, secret in self.secrets.items() if name != root},
        )

    def merged(self, other: Self) -> Self:
        """A root stays where `self` has it, be that the store or an HSM."""
        ours, theirs = self.catalog, other.catalog
        _union(*({n: root.public_key for n, root in each.roots.items()} for each in (ours, theirs)))
        in_hsm = {n: r for n, r in theirs.hsm_roots.items() if n not in self.secrets}
        in_hsm |= ours.hsm_roots
        seals = _union(ours.seals, theirs.seals)
        unfinished = theirs.unfinished | ours.unfinished
        return type(self)(
            catalog=Catalog(
                signer=ours.signer or theirs.signer,
                roots=theirs.roots | ours.roots,  # Homes that share an HSM's key date it apart.
                grant_keys=_union(ours.grant_keys, theirs.grant_keys),
                seals=seals,
                holders=_union(ours.holders, theirs.holders),
                hsm_roots=in_hsm,
                unfinished={n: each for n, each in unfinished.items() if n not in seals},
                broker_keys=_union(ours.broker_keys, theirs.broker_keys),
                marks=_union(ours.marks, theirs.marks),
                retired=theirs.retired | ours.retired,
            ),
            secrets=_union(
                self.secrets, {n: s for n, s in other.secrets.items() if n not in in_hsm}
            ),
        )


def _union(ours: dict[str, _V], theirs: dict[str, _V]) -> dict[str, _V]:
    for name in ours.keys() & theirs.keys():
        if ours[name] != theirs[name]:
            raise KeyStoreError(
                f"The key store holds a different entry for {name}, and never overwrites one.",
                "Nothing was changed.",
            )
    return ours | theirs
