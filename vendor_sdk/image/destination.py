"""Which folder an image may be written to."""

from pathlib import Path

from semiopen.formats.errors import FormatError, SemiOpenError
from semiopen.formats.image.description import BOOT_FILES, DESCRIPTION_FILE
from semiopen.runtime.packages.staging import is_vacant, refuse_strays
from semiopen.vendor_sdk.image.inputs.lock import INPUTS_FOLDER, LOCK_FILE, ROOT_KEY_FILE, read_lock
from semiopen.vendor_sdk.image.sbom import SBOM_FILE


def check_destination(output: Path, overwrite: bool) -> None:
    """Only an image is ever replaced, and only one that holds nothing else."""
    if is_vacant(output):
        return
    try:
        lock = read_lock(output / INPUTS_FOLDER)
    except FormatError:
        lock = None
    if lock is None or not (output / DESCRIPTION_FILE).is_file():
        raise SemiOpenError(
            f"{output} exists and is not a whole image, so it is never replaced.",
            "Choose another folder.",
        )
    if not overwrite:
        raise SemiOpenError(
            f"{output} holds an image already.", "Choose another folder, or pass --overwrite."
        )
    ours = {*BOOT_FILES, DESCRIPTION_FILE, SBOM_FILE}
    ours |= {f"{INPUTS_FOLDER}/{name}" for name in (*lock.packages, LOCK_FILE, ROOT_KEY_FILE)}
    refuse_strays(output, ours, "image")
