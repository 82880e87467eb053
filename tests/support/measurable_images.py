"""Images of a few kilobytes, which boot nothing but have just what the predictors read."""

import lzma
import struct
from uuid import UUID

from sevsnpmeasure import guest, vcpu_types
from sevsnpmeasure.sev_mode import SevMode

from semiopen.formats.files import sha256_file
from semiopen.formats.image.description import BOOT_FILES, ImageDescription
from semiopen.vendor_sdk.measuring.prediction import predict

_PAGE = 4096


def measurable_image(folder, signer, *, engine="onnx", initrd=b"initrd", firmware_mark=b""):
    folder.mkdir()
    firmware = _firmware(firmware_mark)
    files = (firmware, firmware, _kernel(), initrd, b"quiet panic=-1")
    for name, data in zip(BOOT_FILES, files, strict=True):
        (folder / name).write_bytes(data)
    description = ImageDescription(
        semiopen_version="0",
        engine=engine,
        signer=signer,
        files={name: sha256_file(folder / name) for name in BOOT_FILES},
        unpacked_bytes=1,
        **vars(predict(folder)),
    )
    (folder / "image.json").write_bytes(description.to_bytes(indent=1))
    return folder


def launch_digest(folder, vcpus=2, cpu="EPYC-Genoa"):
    """By sev-snp-measure's own route, from the files."""
    paths = (str(folder / name) for name in ("ovmf-snp.fd", "vmlinuz", "initrd"))
    line = (folder / "cmdline").read_text()
    signature = vcpu_types.CPU_SIGS[cpu]
    return guest.calc_launch_digest(SevMode.SEV_SNP, vcpus, signature, *paths, line, 1).hex()


def _firmware(mark):
    """One page, with the tables of both SEV-SNP and TDX."""
    secrets, hashes = (0x80D000, _PAGE, 2), (0x810000, _PAGE, 16)
    sev = struct.pack("<4s9I", b"ASEV", 40, 1, 2, *secrets, *hashes)
    tdx = struct.pack("<4s3I2I2Q2I", b"TDVF", 48, 1, 1, 0, _PAGE, 2**32 - _PAGE, _PAGE, 0, 1)
    code = lzma.compress(b"initrd=initrd \0etc/boot/kernel", lzma.FORMAT_ALONE, preset=0)
    guid = UUID("ee4e5898-3914-4259-9d6e-dc7bd79403cf").bytes_le
    drivers = struct.pack("<I16sI", 24 + len(code), guid, 24) + code
    entries = {
        "dc886566-984a-4798-a75e-5585a7bf67cc": _PAGE,  # How far from the end each table is.
        "e47a6535-984a-4798-865e-4685a7bf8ec2": _PAGE - len(sev),
        "7255371f-3a3b-4b04-927b-1da6efa8d454": 0x810C00,  # The place of the kernel's hashes.
        "00f771de-1a7e-4fcb-890e-68c77e2fb44e": 0x80B004,  # Where the other vCPUs start.
    }
    table = b"".join(struct.pack("<IH16s", n, 22, UUID(key).bytes_le) for key, n in entries.items())
    footer = UUID("96b582de-1fb2-45f7-baea-a366c55a082d").bytes_le
    end = table + struct.pack("<H16s32x", len(table) + 18, footer)
    return (sev + tdx + drivers + mark).ljust(_PAGE - len(end), b"\0") + end


def _kernel():
    """A PE file with no sections, and the header of a bzImage."""
    data = bytearray(_PAGE)
    for offset, value in {
        0x000: b"MZ",
        0x03C: struct.pack("<I4s2H12x2HH", 0x40, b"PE", 0x8664, 0, 240, 2, 0x20B),
        0x078: struct.pack("<2I", _PAGE, 512),  # Alignments.
        0x090: struct.pack("<2I", _PAGE, _PAGE),  # The sizes of the image and its headers.
        0x0C4: struct.pack("<I", 16),  # The number of directories.
        0x202: b"HdrS",
        0x20E: struct.pack("<H", 0x100),
        0x300: b"6.12.0",
    }.items():
        data[offset : offset + len(value)] = value
    return bytes(data)
