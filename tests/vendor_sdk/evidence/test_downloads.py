"""Every request here goes to a server that the test itself runs on loopback."""

import email.utils
import gzip
import json
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from semiopen.formats.licensing.key_release import Evidence
from semiopen.vendor_sdk.evidence.downloader import MAX_BYTES, Services
from semiopen.vendor_sdk.evidence.verifier import EvidenceVerifier
from support.fake_amd import CHIP_ID

NOW = 1_780_272_000
CHAIN = "/vcek/v1/Milan/cert_chain"
VCEK = f"/vcek/v1/Milan/{CHIP_ID}?blSPL=4&teeSPL=1&snpSPL=24&ucodeSPL=219"
TRICKLE = (None, {}, b"")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        usual = server.pages.get(self.path, (404, {}, b""))
        status, headers, body = server.first.pop(0) if server.first else usual
        with suppress(OSError):
            while status is None and not server.stopping.wait(0.05):
                self.wfile.write(b"H")
            self.send_response(status or 500)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def service(tmp_path, monkeypatch):
    """`pages` holds the usual answers, and `first` any that come before them."""
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.first, server.requests = {}, [], []
        server.stopping = threading.Event()
        url = f"http://127.0.0.1:{server.server_port}"
        server.verifier = lambda seconds=10, download=True: EvidenceVerifier(
            tmp_path, download=download, services=Services(url, url, f"{url}/root", seconds)
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.stopping.set()
        server.shutdown()


@pytest.fixture
def bare(service, untrusted_amd):
    """Evidence with no certificates, which `service` has."""
    service.pages[CHAIN] = (200, {}, untrusted_amd.chain_pem)
    service.pages[VCEK] = (200, {}, untrusted_amd.vcek())
    return untrusted_amd.evidence(with_table=False)


def test_certificates_are_fetched_once_and_kept(service, amd, bare):
    assert not service.verifier(download=False).appraise(bare, NOW).ok
    assert service.requests == []
    verifier = service.verifier()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: verifier.appraise(bare, NOW).ok, range(8)))
    assert service.verifier().appraise(bare, NOW).ok
    assert service.requests == [CHAIN, VCEK]


def test_a_full_table_needs_no_download(service, amd):
    assert service.verifier().appraise(amd.evidence(), NOW).ok
    assert service.requests == []


def test_a_downloaded_root_is_neither_trusted_nor_kept(service, bare, tmp_path):
    assert "pinned AMD root" in service.verifier().appraise(bare, NOW).failures[0]
    assert list(tmp_path.iterdir()) == []


def test_a_forgery_is_not_asked_about_twice(service, amd, bare, tmp_path):
    forged = Evidence(tee="sev-snp", report=bare.report.replace(b"\x5e" * 48, bytes(48)))
    verifier = service.verifier()
    assert not any(verifier.appraise(forged, NOW).ok for _ in range(3))
    assert service.requests == [CHAIN, VCEK]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("snp/milan-v2", "Milan/{}?blSPL=3&teeSPL=0&snpSPL=8&ucodeSPL=115"),
        ("snp/turin-v5", "Turin/{:.16}?fmcSPL=1&blSPL=1&teeSPL=1&snpSPL=4&ucodeSPL=81"),
    ],
)
def test_real_certificates_are_found_by_chip_and_tcb(service, sample, name, path):
    real = sample(name)
    paths = {"cert": path.format(real.expected["chip_id"]), "chain": f"{path[:5]}/cert_chain"}
    for kind, file in real.inputs.items():
        service.pages[f"/vcek/v1/{paths[kind]}"] = (200, {}, file.read_bytes())
    assert service.verifier().appraise(Evidence(tee="sev-snp", report=real.data), real.at).ok


def test_a_short_pause_is_waited_out(service, amd, bare):
    service.first = [(429, {"Retry-After": "1"}, b"")]
    start = time.monotonic()
    assert service.verifier().appraise(bare, NOW).ok
    assert time.monotonic() - start >= 1
    assert service.requests == [CHAIN, CHAIN, VCEK]


@pytest.mark.parametrize("form", ["seconds", "date", "nonsense"])
def test_a_long_pause_stops_every_request(service, amd, bare, form):
    date = email.utils.formatdate(time.time() + 600, usegmt=True)
    service.first = [(429, {"Retry-After": {"seconds": "600", "date": date}.get(form, "x")}, b"")]
    verifier = service.verifier(seconds=5)
    for evidence in (bare, amd.evidence(with_table=False, chip_id="c2" * 64)):
        assert "limiting requests" in verifier.appraise(evidence, NOW).failures[-1]
    assert service.requests == [CHAIN]


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([(429, {"Retry-After": "0"}, b"")] * 3, "limiting requests"),
        ([(500, {}, b"")], "HTTP 500"),
        ([(302, {"Location": "/elsewhere"}, b"")], "HTTP 302"),
        ([(200, {}, bytes(MAX_BYTES + 1))], "is over"),
        ([(200, {}, b"<html>")], "not a certificate"),
        ([(200, {"Content-Length": "9"}, b"cut")], "not valid HTTP"),
        ([TRICKLE], "timed out"),
    ],
)
def test_a_bad_answer_is_a_failure_with_its_cause(service, amd, bare, answers, cause):
    service.first = list(answers)
    assert cause in service.verifier(seconds=2).appraise(bare, NOW).failures[-1]
    assert service.requests == [CHAIN] * len(answers)


def test_a_compressed_answer_is_not_unpacked(service, amd, bare):
    service.first = [(200, {"Content-Encoding": "gzip"}, gzip.compress(amd.chain_pem))]
    assert "not a certificate" in service.verifier().appraise(bare, NOW).failures[-1]


@pytest.mark.parametrize("prefix", ["http://", ""])
def test_the_schemes_own_proxy_is_used_whatever_all_proxy_says(
    service, amd, bare, monkeypatch, prefix
):
    address = f"127.0.0.1:{service.server_port}"
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", prefix + address)
    monkeypatch.setenv("all_proxy", f"socks5://{address}")
    # A client names the whole URL only to a proxy.
    service.pages = {f"http://{address}{path}": page for path, page in service.pages.items()}
    assert service.verifier().appraise(bare, NOW).failures == []


def test_a_malformed_proxy_address_is_not_quoted(service, amd, bare, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:hunter2/@127.0.0.1:{service.server_port}")
    failure = service.verifier().appraise(bare, NOW).failures[-1]
    assert failure.endswith("failed: the proxy's address cannot be used.")


def serve_collateral(service, real):
    parts = json.loads(real.inputs["collateral"].read_text())

    def chain(header, key):
        return {header: urllib.parse.quote(parts[f"{key}_issuer_chain"])}

    def signed(member, key):
        return f'{{"{member}":{parts[key]},"signature":"{parts[key + "_signature"]}"}}'.encode()

    service.pages = {
        f"/tdx/certification/v4/tcb?fmspc={real.expected['fmspc']}&update=early": (
            200,
            chain("TCB-Info-Issuer-Chain", "tcb_info"),
            signed("tcbInfo", "tcb_info"),
        ),
        "/tdx/certification/v4/qe/identity?update=early": (
            200,
            chain("SGX-Enclave-Identity-Issuer-Chain", "qe_identity"),
            signed("enclaveIdentity", "qe_identity"),
        ),
        "/sgx/certification/v4/pckcrl?ca=platform&encoding=der": (
            200,
            chain("SGX-PCK-CRL-Issuer-Chain", "pck_crl"),
            bytes.fromhex(parts["pck_crl"]),
        ),
        "/root": (200, {}, bytes.fromhex(parts["root_ca_crl"])),
    }


def test_collateral_that_no_longer_serves_is_replaced(service, sample, tmp_path):
    real = sample("tdx/v4-uptodate")
    evidence = Evidence(tee="tdx", report=real.data)
    assert "HTTP 404" in service.verifier().appraise(evidence, real.at).failures[-1]
    (tmp_path / "intel").mkdir()
    unfit = sample("tdx/v5-old-tcb").inputs["collateral"].read_bytes()
    (tmp_path / "intel/B0C06F000000.json").write_bytes(unfit)
    serve_collateral(service, real)
    service.requests.clear()
    assert service.verifier().appraise(evidence, real.at).failures == []
    assert service.verifier().appraise(evidence, real.at).ok
    assert sorted(service.requests) == sorted(service.pages)
