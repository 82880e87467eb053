"""Firmware and kernels of a few pages, whose every part a test can choose, and Debian's own."""

import hashlib
import io
import lzma
import struct
import subprocess
import tarfile
from uuid import UUID

PAGE = 4096
PCI_BUS = "93b80004-9fb3-11d4-9a3a-0090273fc14d"
TPM = "fdff263d-5f68-4591-87ba-b768f445a9af"
RTMRS = "f062221e-c607-44c2-b0b4-c3886331d351"
TABLE_ADDRESS = 0x810C00
# Each is an address, a size and a kind: memory, secrets, CPUID, and the kernel's hashes.
SNP_SECTIONS = (
    (0x800000, 9 * PAGE, 1),
    (0x80D000, PAGE, 2),
    (0x80E000, PAGE, 3),
    (0x810000, PAGE, 16),
)
# Each is an offset, a size in the file, an address, a size in memory, a kind and attributes.
TDX_SECTIONS = (
    (PAGE, 3 * PAGE, 2**32 - 3 * PAGE, 3 * PAGE, 0, 1),
    (0, PAGE, 2**32 - 4 * PAGE, PAGE, 1, 0),
    (0, 0, 0x809000, 2 * PAGE, 2, 0),
    (0, 0, 0x900000, PAGE, 4, 2),
)
LOADER = b"initrd=initrd \0etc/boot/\0"


def noise(name, size):
    return hashlib.shake_128(name.encode()).digest(size)


def driver(guid, body=b"code"):
    size = (24 + len(body)).to_bytes(3, "little")
    return UUID(guid).bytes_le + b"\x00\xaa\x07\x00" + size + b"\xf8" + body


def made_up_firmware(
    code=LOADER, snp=SNP_SECTIONS, tdx=TDX_SECTIONS, table_address=TABLE_ADDRESS, name="firmware"
):
    """Four pages: its drivers (unless `code` is None), noise, and the tables at the end."""
    start = b""
    if code is not None:
        packed = lzma.compress(code, lzma.FORMAT_ALONE, preset=0)
        guid = UUID("ee4e5898-3914-4259-9d6e-dc7bd79403cf").bytes_le
        start = struct.pack("<I16sI", 24 + len(packed), guid, 24) + packed
    for_snp = struct.pack("<4s3I", b"ASEV", 16 + 12 * len(snp), 1, len(snp))
    for_snp += b"".join(struct.pack("<3I", *section) for section in snp)
    for_tdx = UUID("e9eaf9f3-168e-44d5-a8eb-7f4d8738f6ae").bytes_le
    for_tdx += struct.pack("<4s3I", b"TDVF", 16 + 32 * len(tdx), 1, len(tdx))
    for_tdx += b"".join(struct.pack("<2I2Q2I", *section) for section in tdx)
    entries = {
        "dc886566-984a-4798-a75e-5585a7bf67cc": PAGE,  # How far from the end each table is.
        "e47a6535-984a-4798-865e-4685a7bf8ec2": PAGE - len(for_snp) - 16,
        "7255371f-3a3b-4b04-927b-1da6efa8d454": table_address,
        "00f771de-1a7e-4fcb-890e-68c77e2fb44e": 0x80B004,  # Where the other vCPUs start.
    }
    table = b"".join(struct.pack("<IH16s", n, 22, UUID(key).bytes_le) for key, n in entries.items())
    footer = UUID("96b582de-1fb2-45f7-baea-a366c55a082d").bytes_le
    end = table + struct.pack("<H16s32x", len(table) + 18, footer)
    last_page = (for_snp + for_tdx).ljust(PAGE - len(end), b"\0") + end
    return start + noise(name, 3 * PAGE - len(start)) + last_page


def made_up_kernel(version="6.12.0", signature=b"signed"):
    """A bzImage that is also a PE file: a page of headers, a section, loose bytes, a signature."""
    headers = bytearray(PAGE)
    body = noise("kernel", PAGE + 8)
    for offset, value in {
        0x000: b"MZ",
        0x03C: struct.pack("<I4s2H12x2HH", 0x40, b"PE", 0x8664, 1, 240, 2, 0x20B),
        0x078: struct.pack("<2I", PAGE, 512),  # Alignments.
        0x090: struct.pack("<2I", 2 * PAGE, PAGE),  # The sizes of the image and its headers.
        0x0C4: struct.pack("<I32x2I", 16, PAGE + len(body), len(signature)),
        0x148: struct.pack("<8s4I", b".text", PAGE, PAGE, PAGE, PAGE),
        0x202: b"HdrS",
        0x20E: struct.pack("<H", 0x100),
        0x300: version.encode(),
    }.items():
        headers[offset : offset + len(value)] = value
    return bytes(headers) + body + signature


def write_boot_files(folder, **changes):
    files = {
        "snp": ("ovmf-snp.fd", made_up_firmware()),
        "tdx": ("ovmf-tdx.fd", made_up_firmware(LOADER + driver(RTMRS), name="other")),
        "kernel": ("vmlinuz", made_up_kernel()),
        "initrd": ("initrd", noise("initrd", 5000)),
        "cmdline": ("cmdline", b"quiet panic=-1"),
    }
    folder.mkdir(exist_ok=True)
    for key, (name, data) in files.items():
        (folder / name).write_bytes(changes.pop(key, data))
    assert not changes
    return folder


def debian_firmware(image, package, name):
    """As Debian ships it, from the packages that the image keeps."""
    [deb] = (image / "inputs").glob(f"{package}_*.deb")
    files = subprocess.run(["dpkg-deb", "--fsys-tarfile", deb], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(files.stdout)) as archive:
        return archive.extractfile(f"./usr/share/ovmf/{name}").read()
