"""Version 2 of a request, and terms that name several brokers."""

import base64
import hashlib
import json

import pytest

import semiopen
from semiopen.formats.licensing.key_release import Request
from semiopen.formats.licensing.license import Terms, read_license
from support.paths import TESTS

SAMPLES = TESTS / "vectors/leases-v2"


def test_the_terms_are_read_and_written_back_unchanged():
    license = read_license(SAMPLES / "license.json")
    signed = license.envelope.unverified_payload
    assert (license.terms.to_bytes(), license.terms.is_unlimited) == (signed, True)
    urls = [broker.url for broker in license.terms.brokers]
    assert urls == ["https://a.example.com", "https://b.example.com:8750"]
    with pytest.raises(semiopen.FormatError, match="version 1 lacks"):
        Terms.from_fields(json.loads(signed) | {"format_version": 1}, "It")


def test_the_request_is_read_and_binds_its_demand_as_the_specification_says():
    data = (SAMPLES / "request.json").read_bytes()
    request, fields = Request.parse(data, "It"), json.loads(data)
    assert (request.to_bytes(indent=1), request.protocol, fields["format_version"]) == (data, 3, 2)
    claims = fields["claims"]
    names = "package_id seal_id manifest_sha256 root_fingerprint license_sha256"
    parts = [
        b"semiopen.request.v1",
        bytes.fromhex(claims["nonce"]),
        base64.b64decode(claims["hpke_key"]),
        *(bytes.fromhex(claims[name]) for name in (*names.split(), "tls_certificate_sha256")),
        base64.b64decode(claims["enclave_key"]),
        *(count.to_bytes(8, "big") for count in (4000, 4192, 20_000)),
    ]
    digest = hashlib.sha512(b"".join(len(part).to_bytes(4, "big") + part for part in parts))
    assert digest.digest() == request.claims.report_data == request.evidence.report
