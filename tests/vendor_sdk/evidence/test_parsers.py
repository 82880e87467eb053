"""Whatever the bytes, a parser gives a value or one of our errors."""

import random

import dcap_qvl
import pytest
from hypothesis import HealthCheck, assume, given, settings, strategies as st

from semiopen.formats.errors import FormatError, SemiOpenError
from semiopen.formats.licensing.key_release import Evidence
from semiopen.formats.tee.hardware_policy import HardwarePolicy, Machine
from semiopen.formats.tee.snp_report import parse_certificate_table
from semiopen.runtime.enclave.attestation.machine import OwnReport, _describe_tdx
from semiopen.vendor_sdk.evidence.policy_input import HardwareOptions, build_policy
from semiopen.vendor_sdk.evidence.snp.certificates import load_revocation_list
from semiopen.vendor_sdk.evidence.tdx.quote_checks import QuoteChecker
from support.fake_amd import CHIP_ID, MEASUREMENT, TCB, certificate_table

NOW = 1_780_272_000
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
# Each edit is a place, how many bytes to drop there, and what to put in.
edits = st.lists(
    st.tuples(st.integers(0, 1 << 15), st.integers(0, 4), st.binary(max_size=4)), max_size=4
)


def edited(data, changes):
    for place, dropped, added in changes:
        place %= len(data) + 1
        data = data[:place] + added + data[place + dropped :]
    return data


def outcome(parse, *args, **options):
    try:
        return parse(*args, **options)
    except SemiOpenError as error:
        return error


@seeded
@given(to_report=edits, to_table=edits)
def test_damaged_snp_evidence_passes_only_with_its_report_intact(
    amd, verifier, to_report, to_table
):
    genuine = amd.evidence()
    report, table = edited(genuine.report, to_report), edited(genuine.certificates, to_table)
    appraisal = verifier.appraise(Evidence(tee="sev-snp", report=report, certificates=table), NOW)
    assert appraisal.failures or report == genuine.report


@seeded
@given(to_quote=edits, to_collateral=edits)
def test_a_damaged_quote_passes_only_with_its_body_intact(sample, to_quote, to_collateral):
    real = sample("tdx/v4-uptodate")
    data = edited(real.data, to_quote)
    collateral = edited(real.inputs["collateral"].read_bytes(), to_collateral)
    quote = outcome(QuoteChecker, data)
    if isinstance(quote, QuoteChecker):
        assert quote.appraise(collateral, real.at).failures or data[:632] == real.data[:632]
    assert isinstance(outcome(_describe_tdx, data), OwnReport | SemiOpenError)


@seeded
@given(name=st.sampled_from(["v4-uptodate", "v4-debug", "v5-old-tcb"]), data=st.data())
def test_a_quotes_facts_are_those_of_the_body_that_dcap_qvl_verifies(sample, name, data):
    raw = bytearray(sample(f"tdx/{name}").data)
    raw[54:632] = random.Random(data.draw(st.integers())).randbytes(578)
    raw[data.draw(st.integers(0, 53))] = data.draw(st.integers(0, 255))
    checker = outcome(QuoteChecker, bytes(raw))
    assume(isinstance(checker, QuoteChecker))
    appraisal, body = checker.refuse(), dcap_qvl.parse_quote(bytes(raw)).report
    rtmrs = [each.hex() for each in (body.rt_mr0, body.rt_mr1, body.rt_mr2, body.rt_mr3)]
    assert appraisal.measurement == ":".join([body.mr_td.hex(), *rtmrs[:3]])
    assert (appraisal.rtmrs, appraisal.report_data) == (rtmrs, body.report_data.hex())
    assert bytes(appraisal.reported_tcb.values()) == body.tee_tcb_svn[:3]
    failures = " ".join(appraisal.failures)
    assert ("debugging" in failures) == bool(body.td_attributes[0] & 0x01)
    assert ("migration" in failures) == bool(body.td_attributes[3] & 0x20)


@seeded
@given(changes=edits)
def test_a_damaged_revocation_list_never_drops_its_entry(amd, changes):
    crl = outcome(load_revocation_list, edited(amd.crl(revoke_ask=True), changes), "The list")
    assert (
        isinstance(crl, FormatError)
        or amd.ask.serial_number in crl.serials
        or not crl.parsed.is_signature_valid(amd.ark.public_key())
    )


@seeded
@given(changes=edits, encoding=st.sampled_from(["utf-8", "utf-16"]))
def test_a_damaged_machine_file(tmp_path, changes, encoding):
    text = Machine(tee="sev-snp", product="Turin", chip_id=CHIP_ID, tcb=TCB).model_dump_json()
    path = tmp_path / "machine"
    path.write_bytes(edited(text.encode(encoding), changes))
    policy = outcome(build_policy, ["sev-snp"], HardwareOptions([MEASUREMENT], machines=[path]))
    assert isinstance(policy, SemiOpenError) or len(policy.chip_ids) == 1


@seeded
@given(
    option=st.sampled_from(["measurements", "chip_ids", "tcb_floors"]),
    text=st.text() | st.from_regex(r"(?i)(milan|turin):(\w{1,3}=\d{1,4},?|snp=\d+)+"),
)
def test_any_typed_value(option, text):
    options = HardwareOptions(**{"measurements": [MEASUREMENT], option: [text]})
    policy = outcome(build_policy, ["sev-snp"], options)
    assert isinstance(policy, HardwarePolicy | SemiOpenError)


def test_a_table_is_bounded_by_its_own_bytes():
    table = certificate_table(vcek=b"one", ark=b"two")
    assert parse_certificate_table(table + bytes(4096)) == [b"one", b"two"]
    assert parse_certificate_table(b"\x01" + table[1:]) == [b"two"]
    for broken in (table[:-1], table[:10], table[:24] * 100 + bytes(24)):
        with pytest.raises(FormatError):
            parse_certificate_table(broken)
