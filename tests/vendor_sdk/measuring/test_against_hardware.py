"""The predictors, held to what real machines reported. Their boot files are known by digest."""

import json

import pytest
from sevsnpmeasure.ovmf import OvmfSevMetadataSectionDesc

from semiopen.formats.tee.snp_report import SnpReport
from semiopen.formats.tee.tdx_quote import TdxQuote
from semiopen.vendor_sdk.measuring import tdx
from semiopen.vendor_sdk.measuring.snp import KernelHashes, SnpFirmware, launch_digests
from support.event_logs import read_events


@pytest.fixture
def boots(shared):
    return shared / "evidence" / "boot"


def test_the_launch_digest_is_the_one_that_a_milan_reported(boots):
    given = json.loads((boots / "snp/inputs.json").read_text())
    firmware = SnpFirmware(
        bytes.fromhex(given["ovmf_hash"]),
        [OvmfSevMetadataSectionDesc(*section.values()) for section in given["ovmf_sections"]],
        given["sev_hashes_table_gpa"],
        given["sev_es_reset_eip"],
    )
    digests = (bytes.fromhex(given[name]) for name in ("kernel_hash", "initrd_hash"))
    hashes = KernelHashes(*digests, given["base_cmdline"])
    predicted = launch_digests(firmware, hashes, given["vcpu_type"], given["guest_features"], 4)
    reported = SnpReport.parse((boots / "snp/report.bin").read_bytes()).measurement.hex()
    assert [vcpus for vcpus, digest in predicted if digest == reported] == [given["vcpus"]]


def test_rtmr_1_and_2_are_the_ones_that_a_xeon_quoted(boots):
    given = json.loads((boots / "tdx/inputs.json").read_text())
    kernel, cmdline, initrd = (
        bytes.fromhex(given[name])
        for name in ("kernel_authenticode", "cmdline_sha384", "initrd_sha384")
    )
    quote = TdxQuote.parse((boots / "tdx/quote.bin").read_bytes())
    assert tdx.replay(tdx.rtmr1_events(kernel)) == quote.rtmrs[1].hex()
    assert tdx.replay(tdx.rtmr2_events(cmdline, initrd)) == quote.rtmrs[2].hex()


def test_a_real_event_log_replays_to_its_report_and_holds_the_predicted_events(boots):
    events = list(read_events((boots / "tdx-log/ccel.bin").read_bytes()))
    report = (boots / "tdx-log/tdreport.bin").read_bytes()
    # The log counts MRTD as register 0.
    rtmrs = [[each.sha384 for each in events if each.register == n] for n in (1, 2, 3)]
    assert "".join(map(tdx.replay, rtmrs)) == report[720:864].hex()

    def labelled(label):
        [digest] = [each.sha384 for each in events if label in each.description]
        return digest

    assert rtmrs[1] == tdx.rtmr1_events(labelled("kernel".encode("utf-16-le")))
    assert rtmrs[2] == tdx.rtmr2_events(labelled(b"LoadOptions"), labelled(b"Linux initrd"))
