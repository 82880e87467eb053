import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from semiopen.formats.licensing.key_release import Evidence
from semiopen.vendor_sdk.evidence.from_file import verify_evidence
from semiopen.vendor_sdk.evidence.snp import chain as _amd_chain
from support.fake_amd import DEBUG, MIGRATION, POLICY, FakeAmd, certificate_table

NOW = 1_780_272_000


def with_table(evidence, table):
    return evidence.model_copy(update={"certificates": table})


def only_failure(verifier, evidence):
    (failure,) = verifier.appraise(evidence, NOW).failures
    return failure


@pytest.mark.parametrize("product", ["Milan", "Genoa", "Turin"])
def test_the_hosts_table_suffices(product, verifier, monkeypatch, tmp_path):
    amd = FakeAmd.load(FakeAmd(product).save(tmp_path / "fake")).trust(monkeypatch)
    appraisal = verifier.appraise(amd.evidence(b"r" * 64, launch_tcb={"snp": 3}), NOW)
    assert appraisal.failures == []
    assert (appraisal.product, appraisal.report_data) == (product, "72" * 64)
    assert (appraisal.reported_tcb["snp"], appraisal.launch_tcb["snp"]) == (24, 3)


def test_no_input_makes_a_root_trusted(untrusted_amd, verifier, tmp_path, monkeypatch):
    amd, folder = untrusted_amd, tmp_path / "amd"
    (folder / "chain.pem").write_bytes(amd.chain_pem)
    (folder / "vcek.der").write_bytes(amd.vcek())
    (folder / "Milan.crl").write_bytes(amd.crl())
    (tmp_path / "report").write_bytes(amd.report())
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "chain.pem"))
    pins = dict(_amd_chain._PINNED_ROOTS)
    files = {"cert": folder / "vcek.der", "chain": folder / "chain.pem"}

    assert "pinned AMD root" in only_failure(verifier, amd.evidence())
    assert "pinned AMD root" in verify_evidence(tmp_path / "report", **files).failures[0]
    assert pins == _amd_chain._PINNED_ROOTS
    assert sorted(pins.values()) == ["Genoa", "Milan", "Turin"]
    amd.trust(monkeypatch)
    assert verify_evidence(tmp_path / "report", **files).ok


def test_a_real_root_does_not_vouch_for_its_namesakes(untrusted_amd, verifier, tmp_path, sample):
    sample("snp/milan-v2").drop_into(tmp_path)
    assert "pinned AMD root" in only_failure(verifier, untrusted_amd.evidence())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"policy": POLICY | DEBUG}, "debugging"),
        ({"policy": POLICY | MIGRATION}, "migration"),
        ({"patches": {0x188: b"\x19\x11"}}, "is not a Milan"),
        ({"patches": {0x188: b"\x1a\x50"}}, "is not a Milan"),
        ({"patches": {0x186: b"\x19"}}, "claims snp=25, but its VCEK certifies 24"),
        ({"patches": {0x1A0: b"\x07"}}, "No VCEK certificate for this chip"),
        ({"patches": {0x048: bytes([7 << 2])}}, "neither a VCEK nor a VLEK"),
        ({"patches": {0x048: bytes([1 << 2])}}, "No VLEK"),
        ({"patches": {0x034: b"\x02"}}, "signature algorithm"),
        ({"version": 1}, "version 1"),
        ({"version": 7}, "version 7"),
    ],
)
def test_a_well_signed_report_is_still_refused(amd, verifier, fields, cause):
    assert cause in only_failure(verifier, amd.evidence(**fields))


def test_every_fault_is_listed(amd, verifier):
    evidence = amd.evidence(policy=POLICY | DEBUG | MIGRATION)
    assert (
        len(verifier.appraise(with_table(evidence, amd.table(not_after=NOW - 1)), NOW).failures)
        == 3
    )


def test_a_vlek_must_come_from_the_asvk(amd, verifier):
    evidence = amd.evidence(patches={0x048: bytes([1 << 2])})
    assert "pinned" in only_failure(verifier, with_table(evidence, amd.table(name="SEV-VLEK")))


def test_a_masked_chip_id_is_still_genuine(amd, verifier):
    appraisal = verifier.appraise(amd.evidence(patches={0x1A0: bytes(64)}), NOW)
    assert (appraisal.ok, appraisal.chip_id) == (True, "0" * 128)


def test_an_expired_ask_is_refused(verifier, monkeypatch):
    amd = FakeAmd(ask_not_after=NOW - 1).trust(monkeypatch)
    assert "SEV-Milan expired" in only_failure(verifier, amd.evidence())


def test_the_vendors_files_make_up_for_a_bad_table(amd, verifier, tmp_path):
    tables = [b"", b"\xff" * 99, certificate_table(vcek=b"junk"), amd.table(not_after=NOW - 1)]
    evidence = [with_table(amd.evidence(), table) for table in tables]
    assert not any(verifier.appraise(each, NOW).ok for each in evidence)
    (tmp_path / "amd/chain.pem").write_bytes(amd.chain_pem)
    (tmp_path / "amd/older.der").write_bytes(amd.vcek(tcb={"snp": 1}))
    (tmp_path / "amd/broken.pem").write_bytes(b"<html>")
    assert "broken.pem" in verifier.appraise(evidence[0], NOW).failures[-1]
    (tmp_path / "amd/vcek.DER").write_bytes(amd.vcek())
    assert all(verifier.appraise(each, NOW).ok for each in evidence)


def test_revocation_lists(amd, verifier, tmp_path):
    def failures(crl):
        (tmp_path / "amd/any.crl").write_bytes(crl)
        return " ".join(verifier.appraise(amd.evidence(), NOW).failures)

    assert failures(amd.crl()) == ""
    assert failures(FakeAmd("Genoa").crl(revoke_ask=True)) == ""
    assert "revoked" in failures(amd.crl(revoke_ask=True))
    assert "expired" in failures(amd.crl(next_update=NOW - 1))
    assert "not signed by ARK-Milan" in failures(FakeAmd().crl())
    assert "not a revocation list" in failures(amd.ark.public_bytes(Encoding.DER))


def test_a_named_revocation_list_must_apply(amd, tmp_path):
    files = {"file": amd.report(), "cert": amd.vcek(), "chain": amd.chain_pem}

    def failures(crl):
        for name, data in (files | {"crl": crl}).items():
            (tmp_path / name).write_bytes(data)
        return " ".join(verify_evidence(**{n: tmp_path / n for n in [*files, "crl"]}).failures)

    assert failures(amd.crl()) == ""
    assert "revoked" in failures(amd.crl(revoke_ask=True))
    assert "not the list of ARK-Milan" in failures(FakeAmd("Genoa").crl())


@pytest.mark.parametrize("tee", ["simulated", "tdx", "sgx"])
def test_a_report_passes_under_no_other_label(amd, verifier, tee):
    genuine = amd.evidence()
    relabelled = Evidence(tee=tee, report=genuine.report, certificates=genuine.certificates)
    assert not verifier.appraise(relabelled, NOW).ok
