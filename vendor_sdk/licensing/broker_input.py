"""A licence's brokers, from the addresses and certificate files that a vendor gives."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from semiopen.formats.errors import LicenseError, SemiOpenWarning
from semiopen.formats.files import StrPath
from semiopen.formats.licensing.license import MAX_BROKERS, Broker
from semiopen.formats.wire.connection_file import is_loopback
from semiopen.vendor_sdk.keys.certificates import certificates_as_pem

_NO_CERTIFICATE = "none"


@dataclass(frozen=True)
class BrokerOptions:
    """An empty list leaves that part as the old terms have it."""

    urls: list[str]
    certificates: list[str | None]  # PEM, or None where a public authority vouches for the broker.

    @classmethod
    def read(
        cls, urls: str | Sequence[str] | None, files: StrPath | Sequence[StrPath] | None
    ) -> Self:
        listed = [urls] if isinstance(urls, str) else list(urls or ())
        if len(listed) > MAX_BROKERS:
            raise LicenseError(f"A licence may name up to {MAX_BROKERS} brokers.")
        for place, url in enumerate(listed):
            _check_address(url)
            if url.rstrip("/") in (earlier.rstrip("/") for earlier in listed[:place]):
                raise LicenseError(f"The broker {url} is named twice.")
        paths = [files] if isinstance(files, str | os.PathLike) else files or ()
        pems = [None if path == _NO_CERTIFICATE else certificates_as_pem(path) for path in paths]
        return cls(listed, pems)

    def __bool__(self) -> bool:
        return bool(self.urls or self.certificates)

    def fields(self, old: Sequence[Broker]) -> dict[str, Any]:
        """The fields of `Terms` that name brokers."""
        urls = self.urls or [each.url for each in old]
        brokers = [
            Broker.from_fields({"url": url, "certificate": pem}, "The broker's address")
            for url, pem in zip(urls, self._certificates(urls, old), strict=True)
        ]
        return {"broker": brokers[0] if brokers else None, "more_brokers": brokers[1:]}

    def _certificates(self, urls: list[str], old: Sequence[Broker]) -> list[str | None]:
        if not self.certificates:
            pinned = {each.url.rstrip("/"): each.certificate for each in old}
            for url in urls:
                is_new = url.rstrip("/") not in pinned
                if is_new and url.startswith("https:") and any(pinned.values()):
                    warnings.warn(
                        f"The licence pinned a broker's certificate, and pins none for {url}. "
                        "Give --broker-certificate, unless a public authority signed that one.",
                        SemiOpenWarning,
                        stacklevel=2,
                    )
            return [pinned.get(url.rstrip("/")) for url in urls]
        if not urls:
            raise LicenseError("A broker's certificate needs the broker's address too.")
        if len(self.certificates) == 1:
            return self.certificates * len(urls)
        if len(self.certificates) != len(urls):
            raise LicenseError(
                f"There are {len(self.certificates)} certificates for {', '.join(urls)}.",
                "Give one for all the brokers, or one for each in the same order. Write "
                f"`{_NO_CERTIFICATE}` for a broker whose certificate a public authority signed.",
            )
        return self.certificates


def _check_address(url: str) -> None:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(url)
    except ValueError:
        raise LicenseError(f"{url!r} is not an http or https address.") from None
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        warnings.warn(
            "Over plain http, onlookers can read the licence's terms and usage, though no key.",
            SemiOpenWarning,
            stacklevel=3,
        )
