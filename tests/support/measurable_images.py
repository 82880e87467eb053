"""Images of a few kilobytes, which boot nothing but have just what the predictors read."""

from sevsnpmeasure import guest, vcpu_types
from sevsnpmeasure.sev_mode import SevMode

from semiopen.formats.files import sha256_file
from semiopen.formats.image.description import BOOT_FILES, ImageDescription
from semiopen.vendor_sdk.measuring.prediction import predict
from support.boot_files import made_up_firmware, write_boot_files


def measurable_image(folder, signer, *, engine="onnx", initrd=b"initrd", firmware_mark=b""):
    firmware = made_up_firmware(name=f"firmware {firmware_mark.hex()}")
    write_boot_files(folder, snp=firmware, tdx=firmware, initrd=initrd)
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
