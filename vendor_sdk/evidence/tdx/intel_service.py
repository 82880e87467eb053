"""Fetching a platform's collateral from Intel's Provisioning Certification Service."""

import json
import re
import urllib.parse

from semiopen.formats.errors import FormatError
from semiopen.vendor_sdk.evidence.downloader import Download, Downloader


def download_collateral(downloader: Downloader, fmspc: str, ca: str) -> bytes:
    """In dcap-qvl's JSON layout. Its own client would heed neither a 429 nor our limits."""
    services, deadline = downloader.services, downloader.new_deadline()
    # Without `update=early`, Intel's ratings may lag its advisories by up to a year.
    tcb, identity, pck_crl, root_crl = (
        downloader.get(url, deadline)
        for url in (
            f"{services.intel}/tdx/certification/v4/tcb?fmspc={fmspc}&update=early",
            f"{services.intel}/tdx/certification/v4/qe/identity?update=early",
            f"{services.intel}/sgx/certification/v4/pckcrl?ca={ca}&encoding=der",
            services.intel_root_crl,
        )
    )
    tcb_info, tcb_signature = _signed_member(tcb, "tcbInfo")
    qe_identity, qe_signature = _signed_member(identity, "enclaveIdentity")
    collateral = {
        "pck_crl_issuer_chain": _issuer_chain(pck_crl, "SGX-PCK-CRL-Issuer-Chain"),
        "root_ca_crl": root_crl.body.hex(),
        "pck_crl": pck_crl.body.hex(),
        "tcb_info_issuer_chain": _issuer_chain(tcb, "TCB-Info-Issuer-Chain"),
        "tcb_info": tcb_info,
        "tcb_info_signature": tcb_signature,
        "qe_identity_issuer_chain": _issuer_chain(identity, "SGX-Enclave-Identity-Issuer-Chain"),
        "qe_identity": qe_identity,
        "qe_identity_signature": qe_signature,
    }
    return json.dumps(collateral).encode()


def _issuer_chain(download: Download, header: str) -> str:
    if header not in download.headers:
        raise FormatError(f"Intel's answer lacks the header {header}.")
    return urllib.parse.unquote(download.headers[header])


def _signed_member(download: Download, name: str) -> tuple[str, str]:
    """The member's exact text, which is what Intel signed, and the signature."""
    try:
        text = download.body.decode()
        signature = json.loads(text)["signature"]
        found = re.search(rf'"{name}"\s*:\s*', text)
        if found and isinstance(signature, str):
            _, end = json.JSONDecoder().raw_decode(text, found.end())
            return text[found.end() : end], signature
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise FormatError(f"Intel's answer holds no signed {name}.")
