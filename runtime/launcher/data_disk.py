"""Making a VM's data disk, for as long as it is needed."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from semiopen.formats.files import StrPath, open_regular, read_capped, require_room, user_path
from semiopen.formats.image.disk import Cargo, DiskHeader, write_disk
from semiopen.formats.package.file_faults import FETCH_AGAIN, changed_files, refuse_faults
from semiopen.formats.package.manifest import MANIFEST_FILE, SHARD_FILE
from semiopen.formats.package.signature import SIGNATURE_FILE
from semiopen.formats.package.signed import MAX_METADATA_BYTES, SignedPackage


def gather_cargo(
    package: SignedPackage, license: StrPath, access_token: str, is_air_gapped: bool
) -> Cargo:
    folder, shard = package.folder, {SHARD_FILE: package.digests[SHARD_FILE]}
    # The guest checks this too, but could not tell why a file differs.
    refuse_faults(folder, changed_files(folder, shard, "signed", FETCH_AGAIN))
    return Cargo(
        manifest=read_capped(folder / MANIFEST_FILE, MAX_METADATA_BYTES),
        signature=read_capped(folder / SIGNATURE_FILE, MAX_METADATA_BYTES),
        shard_bytes=(folder / SHARD_FILE).stat().st_size,
        license=read_capped(user_path(license), MAX_METADATA_BYTES),
        access_token=access_token,
        is_air_gapped=is_air_gapped,
    )


@contextlib.contextmanager
def data_disk(
    folder: Path, cargo: Cargo | None = None, shard: Path | None = None
) -> Iterator[Path]:
    """An owner-only file, since it holds the licence. Its name may be removed once QEMU has it."""
    needed = cargo.shard_bytes if cargo else 0
    require_room(folder, needed, "The VM's data disk is made there. Free some room.")
    descriptor, name = tempfile.mkstemp(".disk", ".semiopen-", folder)
    try:
        with open(descriptor, "wb") as disk, contextlib.ExitStack() as stack:
            sealed = stack.enter_context(open_regular(shard)) if shard else None
            write_disk(disk, DiskHeader(cargo=cargo), sealed)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
