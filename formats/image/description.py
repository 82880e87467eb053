"""An image's folder: the files that boot, and `image.json`, which describes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from semiopen.formats.documents import Base64, Count, Document, Label, Record, Sha256
from semiopen.formats.errors import IntegrityError, SourceError
from semiopen.formats.files import StrPath, read_given, sha256_file, user_path
from semiopen.formats.tee.hardware_policy import Name

DESCRIPTION_FILE = "image.json"
SNP_FIRMWARE_FILE = "ovmf-snp.fd"
TDX_FIRMWARE_FILE = "ovmf-tdx.fd"
KERNEL_FILE = "vmlinuz"
INITRD_FILE = "initrd"
CMDLINE_FILE = "cmdline"  # One line of ASCII, with no line break after it.
BOOT_FILES = (SNP_FIRMWARE_FILE, TDX_FIRMWARE_FILE, KERNEL_FILE, INITRD_FILE, CMDLINE_FILE)
GUEST_FEATURES = 1  # SEV-SNP is on and no optional feature is, as QEMU starts a VM by default.

_MAX_DESCRIPTION_BYTES = 1 << 20

Sha384 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{96}$")]


class SnpMeasurement(Record):
    """SEV-SNP's launch digest, for one shape of VM. `cpu` is the name of a QEMU model."""

    vcpus: Annotated[int, Field(ge=1, le=4096)]
    cpu: Name
    guest_features: Count
    measurement: Sha384


class TdxMeasurement(Record):
    """The registers that the files alone decide. RTMR 0 depends on the host, too."""

    mrtd: Sha384
    rtmr1: Sha384
    rtmr2: Sha384


class HashesTable(Record):
    """The boot files' digests, and where SEV-SNP's firmware looks for them.

    On hardware QEMU makes this table itself. Under emulation it must be handed to QEMU.
    """

    address: Count
    table: Base64


class ImageDescription(Document):
    FORMAT = "semiopen.image"

    semiopen_version: Label
    engine: Literal["onnx", "torch"]
    signer: Label  # The fingerprint of the only root key that the image accepts.
    files: dict[str, Sha256]
    unpacked_bytes: Count  # What the initrd's files take of the VM's memory.
    hashes_table: HashesTable
    sev_snp: Annotated[list[SnpMeasurement], Field(min_length=1)]
    tdx: TdxMeasurement

    @model_validator(mode="after")
    def _lists_the_boot_files(self) -> Self:
        if self.files.keys() != set(BOOT_FILES):
            raise ValueError(f"files must hold {', '.join(BOOT_FILES)}")
        return self


@dataclass(frozen=True)
class Image:
    """A folder whose boot files are those that its description lists.

    Nobody signs the description. It shows damage, and only the hardware shows tampering.
    """

    folder: Path
    description: ImageDescription


def open_image(path: StrPath) -> Image:
    folder = user_path(path).absolute()
    if not (folder / DESCRIPTION_FILE).exists():
        raise SourceError(
            f"{folder} is not an image: it has no {DESCRIPTION_FILE}.",
            "Give the folder that `semiopen enclave image` wrote.",
        )
    data = read_given(folder / DESCRIPTION_FILE, _MAX_DESCRIPTION_BYTES, "The description")
    description = ImageDescription.parse(data, str(folder / DESCRIPTION_FILE), is_carried=True)
    for name, digest in description.files.items():
        is_there = (folder / name).exists()
        if not is_there or sha256_file(folder / name) != digest:
            raise IntegrityError(
                f"In the image {folder}, {name} {'has changed' if is_there else 'is missing'}.",
                "Copy the whole folder again, byte for byte.",
            )
    return Image(folder, description)
