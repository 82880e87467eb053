"""Each slip at launch is named. SEV-SNP's measurements here come from sev-snp-measure itself."""

import hashlib

import pytest
from sevsnpmeasure import guest, vcpu_types
from sevsnpmeasure.vmm_types import VMMType

from semiopen import FormatError
from semiopen.formats.files import sha256_file
from semiopen.formats.image.description import BOOT_FILES, Image, ImageDescription
from semiopen.vendor_sdk.measuring import tdx
from semiopen.vendor_sdk.measuring.kernel import authenticode, with_rewritten_header
from semiopen.vendor_sdk.measuring.mismatch import explain_mismatch
from semiopen.vendor_sdk.measuring.prediction import predict
from support.boot_files import made_up_firmware, made_up_kernel, write_boot_files

LINE = "quiet panic=-1"
INITRD = b"the initrd"
OTHER = "ab" * 48


def described(folder):
    description = ImageDescription(
        semiopen_version="0",
        engine="onnx",
        signer="someone",
        files={name: sha256_file(folder / name) for name in BOOT_FILES},
        unpacked_bytes=1,
        **vars(predict(folder)),
    )
    return Image(folder, description)


@pytest.fixture
def small_image(tmp_path):
    return described(write_boot_files(tmp_path, initrd=INITRD, cmdline=LINE.encode()))


def launch_digest(image, vcpus=2, cpu="EPYC-Genoa", line=LINE, features=1, vmm="QEMU", **names):
    names = {"firmware": "ovmf-snp.fd", "kernel": "vmlinuz", "initrd": "initrd"} | names
    paths = [name and str(image.folder / name) for name in names.values()]
    signature = vcpu_types.CPU_SIGS[cpu]
    return guest.snp_calc_launch_digest(
        vcpus, signature, *paths, line, features, "", VMMType[vmm]
    ).hex()


def registers(image, **changes):
    values = dict(image.description.tdx) | changes
    return ":".join([values["mrtd"], OTHER, values["rtmr1"], values["rtmr2"]])


def rtmr2(line, *initrd):
    measured = (f"{line}\0".encode("utf-16-le"), *initrd)
    return tdx.replay(hashlib.sha384(each).digest() for each in measured)


def test_a_listed_measurement_needs_no_explanation_whatever_its_case_or_rtmr_0(small_image):
    assert explain_mismatch(small_image, "sev-snp", launch_digest(small_image).upper()) is None
    assert explain_mismatch(small_image, "tdx", registers(small_image)) is None


@pytest.mark.parametrize(
    ("launch", "cause"),
    [
        ({"vcpus": 3}, "if the VM had 3 vCPUs (the image lists 1, 2, 4, 8, 16, 32 and 64)."),
        ({"vcpus": 256}, "if the VM had 256 vCPUs"),
        ({"cpu": "EPYC-Rome-v2"}, "if the processor model was EPYC-Rome ("),
        ({"features": 0x21}, "if the host turned on DebugSwap (guest features 0x21)."),
        ({"features": 0x221}, "if the host turned on DebugSwap and SecureTSC"),
        ({"kernel": None}, "not measured (kernel-hashes=on was missing)."),
        ({"initrd": None}, "if the VM had no initrd."),
        ({"line": ""}, "if the command line was empty."),
        ({"line": f"{LINE}\n"}, "if the command line had a line break after it."),
        ({"line": "quiet"}, "if the command line was cut off"),
        ({"firmware": "ovmf-tdx.fd"}, "if the firmware was ovmf-tdx.fd, not ovmf-snp.fd."),
        ({"kernel": None, "vmm": "ec2"}, "if the VM was started as AWS"),
        ({"kernel": None, "vmm": "gce"}, "if the VM was started as Google Cloud"),
        ({"initrd": None, "vcpus": 6}, "if the VM had no initrd and the VM had 6 vCPUs"),
    ],
    ids=str,
)
def test_a_slip_at_an_sev_snp_launch_is_named(small_image, launch, cause):
    answer = explain_mismatch(small_image, "sev-snp", launch_digest(small_image, **launch))
    assert cause in answer
    assert "semiopen enclave launch" in answer


def test_no_cause_is_made_up_when_no_launch_fits(tmp_path):
    firmware_only_for_tdx = made_up_firmware(snp=())
    image = described(write_boot_files(tmp_path, tdx=firmware_only_for_tdx))
    answer = explain_mismatch(image, "sev-snp", launch_digest(image, initrd="vmlinuz"))
    assert answer.startswith("No likely launch of this image gives this measurement")


def test_a_description_that_lacks_a_true_measurement_is_blamed(small_image):
    measurement = launch_digest(small_image)
    others = [each for each in small_image.description.sev_snp if each.measurement != measurement]
    image = Image(
        small_image.folder, small_image.description.model_copy(update={"sev_snp": others})
    )
    assert "image.json does not list" in explain_mismatch(image, "sev-snp", measurement)


REWRITTEN = with_rewritten_header(made_up_kernel(), len(INITRD), 2 << 30)


@pytest.mark.parametrize(
    ("register", "value", "cause"),
    [
        ("mrtd", OTHER, "a firmware other than"),
        ("rtmr1", "0" * 96, "RTMR 1 is zero"),
        ("rtmr1", tdx.replay(tdx.rtmr1_events(authenticode(REWRITTEN))), "QEMU rewrote"),
        ("rtmr1", OTHER, "another kernel"),
        ("rtmr2", "0" * 96, "RTMR 2 is zero"),
        ("rtmr2", rtmr2(f"initrd=initrd {LINE}\n", INITRD), "a line break"),
        ("rtmr2", rtmr2("initrd=initrd ", INITRD), "was empty"),
        ("rtmr2", rtmr2(f"{LINE} initrd=initrd", INITRD), "another release of the firmware"),
        ("rtmr2", rtmr2(LINE), "no initrd"),
        ("rtmr2", rtmr2(f"initrd=initrd {LINE}", b"another"), "another initrd or command line"),
    ],
    ids=lambda value: value[:12],
)
def test_only_the_tdx_register_that_differs_is_explained(small_image, register, value, cause):
    answer = explain_mismatch(small_image, "tdx", registers(small_image, **{register: value}))
    assert cause in answer
    named = {"mrtd": "MRTD" in answer, "rtmr1": "RTMR 1" in answer, "rtmr2": "RTMR 2" in answer}
    assert [name for name in named if named[name]] == [register]


def test_an_old_qemu_is_blamed_once_for_both_of_its_marks(small_image):
    mrtd = tdx.TdxFirmware.read(small_image.folder / "ovmf-tdx.fd").mrtd(two_passes=True)
    rtmr1 = tdx.replay(tdx.rtmr1_events(authenticode(REWRITTEN)))
    answer = explain_mismatch(small_image, "tdx", registers(small_image, mrtd=mrtd, rtmr1=rtmr1))
    assert "order of QEMU 8" in answer
    assert "QEMU rewrote" in answer
    assert answer.count("Use QEMU 10.1") == 1


@pytest.mark.parametrize(
    ("tee", "measurement"),
    [("sev-snp", OTHER[1:]), ("sev-snp", "x" * 96), ("tdx", OTHER), ("simulated", OTHER)],
)
def test_what_is_no_measurement_is_refused(small_image, tee, measurement):
    with pytest.raises(FormatError, match="96 hex digits"):
        explain_mismatch(small_image, tee, measurement)
