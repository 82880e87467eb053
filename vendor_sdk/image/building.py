"""Building an image, from fetching its inputs to predicting its measurements."""

import platform
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import semiopen
from semiopen.formats.errors import MissingKeyError, SemiOpenError, SemiOpenWarning, SourceError
from semiopen.formats.files import StrPath, sha256_file, user_path
from semiopen.formats.image.description import (
    BOOT_FILES,
    DESCRIPTION_FILE,
    ImageDescription,
    SnpMeasurement,
    TdxMeasurement,
)
from semiopen.formats.signing import PublicKey
from semiopen.runtime.enclave.guest import layout
from semiopen.runtime.packages.staging import staged_while
from semiopen.vendor_sdk.bundle.building import root_key
from semiopen.vendor_sdk.image.boot_files import write_boot_files
from semiopen.vendor_sdk.image.destination import check_destination
from semiopen.vendor_sdk.image.inputs.apt import fetch_debs
from semiopen.vendor_sdk.image.inputs.gathering import Inputs, gather
from semiopen.vendor_sdk.image.inputs.lock import (
    INPUTS_FOLDER,
    LOCK_FILE,
    ROOT_KEY_FILE,
    Lock,
    read_lock,
)
from semiopen.vendor_sdk.image.inputs.pins import pins_for
from semiopen.vendor_sdk.image.inputs.pip import fetch_wheels
from semiopen.vendor_sdk.image.own_code import code_digest, in_image, own_files
from semiopen.vendor_sdk.image.recipe import Engine
from semiopen.vendor_sdk.image.sbom import SBOM_FILE, sbom
from semiopen.vendor_sdk.jobs.progress import Progress, silent
from semiopen.vendor_sdk.measuring.firmware import require_enforcing
from semiopen.vendor_sdk.measuring.prediction import predict


@dataclass(frozen=True)
class ImageResult:
    """This describes the folder that `build_image` wrote.

    Attributes:
        output: This is the folder.
        signer: This is the fingerprint of the only root key that the image accepts.
        engine: This is `onnx` or `torch`.
        files: This maps the name of each file that boots to its SHA-256.
        sev_snp: These are the predicted launch digests. Each has `vcpus`, `cpu`, `guest_features`
            and `measurement`.
        tdx: This has the predicted `mrtd`, `rtmr1` and `rtmr2`.
        differing: Where `inputs` was an image, this names the files that are not the same
            in both, so it is empty after a faithful rebuild. Otherwise it is `None`.
    """

    output: Path
    signer: str
    engine: str
    files: dict[str, str]
    sev_snp: list[SnpMeasurement]
    tdx: TdxMeasurement
    differing: list[str] | None


def build_image(
    output: StrPath,
    *,
    engine: Literal["onnx", "torch"] | None = None,
    vendor_key: StrPath | None = None,
    inputs: StrPath | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> ImageResult:
    """Build the enclave's VM image, and predict its measurements. This needs no root.

    The bytes depend only on semiopen's code, the public root key and the packages that are kept in
    the image's `inputs` folder, so anyone can build the image again and compare. The build runs
    programs from those packages, and so needs x86-64 Linux.

    Args:
        output: This is the folder to write. It appears whole or not at all.
        engine: An `onnx` image serves packages that have a graph, and a `torch` image serves any.
            The default is the engine of the image in `inputs`, or else `onnx`.
        vendor_key: This file holds the public root key that the enclave will trust. By default the
            key is this home's.
        inputs: This is an earlier image, its `inputs` folder, or a folder of Debian packages and
            wheels. With it nothing is fetched. Without it, apt and pip fetch the packages.
        overwrite: If true, an image that is at `output` already is replaced.
        progress: This is called with the name of each step, and the units done and in all.
    """
    if engine not in (None, *get_args(Engine)):
        raise SemiOpenError(f"The engine must be onnx or torch, not {engine!r}.")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise SemiOpenError(
            "An image is built by its own programs, which this machine cannot run.",
            "Build on x86-64 Linux.",
        )
    destination = user_path(output).resolve()
    check_destination(destination, overwrite)
    source = None if inputs is None else _inputs_folder(inputs)
    earlier = None if source is None else read_lock(source)
    engine = engine or (earlier.engine if earlier else "onnx")
    root = _root_key(vendor_key, source if earlier else None)
    code = own_files(engine)
    lock = Lock(
        semiopen_version=semiopen.__version__,
        engine=engine,
        signer=root.fingerprint,
        code_sha256=code_digest(code),
        packages={},
    )
    if earlier is not None:
        _warn_of_differences(earlier, lock)

    with staged_while(destination, lambda: check_destination(destination, overwrite)) as folder:
        kept = folder / INPUTS_FOLDER
        if source is None:
            packages = _fetch(engine, kept, progress)
        else:
            progress("Checking the inputs", 0, 1)
            packages = gather(source, earlier, engine, kept)
        lock = lock.model_copy(update={"packages": packages.digests})
        (kept / LOCK_FILE).write_bytes(lock.to_bytes(indent=2))
        (kept / ROOT_KEY_FILE).write_bytes(root.pem)
        code[in_image(layout.ROOT_KEY)] = root.pem
        unpacked_bytes = write_boot_files(folder, packages, code, engine, progress)
        progress("Measuring", 0, 1)
        made = _describe(folder, lock, unpacked_bytes)
        (folder / DESCRIPTION_FILE).write_bytes(made.to_bytes(indent=2))
        (folder / SBOM_FILE).write_bytes(sbom(packages, lock, made.files))
        differing = None if source is None else _differing(source.parent, folder)
    return ImageResult(
        destination, made.signer, engine, made.files, made.sev_snp, made.tdx, differing
    )


def _inputs_folder(given: StrPath) -> Path:
    folder = user_path(given).absolute()
    if not folder.is_dir():
        raise SourceError(
            f"{folder} is not a folder.", "Give an image, or a folder of .deb files and wheels."
        )
    if (folder / INPUTS_FOLDER).is_dir():
        return folder / INPUTS_FOLDER
    if (folder / DESCRIPTION_FILE).exists():
        raise SourceError(
            f"The image {folder} has no {INPUTS_FOLDER} folder.",
            "Ask its vendor for the whole image.",
        )
    return folder


def _root_key(vendor_key: StrPath | None, locked: Path | None) -> PublicKey:
    """Never the inputs' own key unasked: whoever supplied them would then choose the root."""
    try:
        return root_key(vendor_key)
    except MissingKeyError as error:
        if locked is None:
            raise
        hint = f"To rebuild a vendor's image, pass --vendor-key {locked / ROOT_KEY_FILE}."
        raise MissingKeyError(error.message, hint) from None


def _warn_of_differences(earlier: Lock, now: Lock) -> None:
    causes = []
    if earlier.signer != now.signer:
        causes.append(f"had the root key {earlier.signer}, and this one has {now.signer}")
    if earlier.engine != now.engine:
        causes.append(f"had the {earlier.engine} engine, and this one has {now.engine}")
    elif earlier.semiopen_version != now.semiopen_version:
        causes.append(
            f"was built by semiopen {earlier.semiopen_version}, and this is {now.semiopen_version}"
        )
    elif earlier.code_sha256 != now.code_sha256:
        causes.append(
            f"was built from other code than this copy of semiopen {now.semiopen_version}"
        )
    for cause in causes:
        message = f"The image that these inputs came with {cause}, so the two will differ."
        warnings.warn(message, SemiOpenWarning, stacklevel=3)


def _fetch(engine: Engine, kept: Path, progress: Progress) -> Inputs:
    with tempfile.TemporaryDirectory(prefix="semiopen-inputs-") as name:
        progress("Fetching Debian's packages", 0, 1)
        fetch_debs(Path(name))
        progress("Fetching wheels", 0, 1)
        fetch_wheels(pins_for(engine).values(), Path(name))
        return gather(Path(name), None, engine, kept)


def _describe(folder: Path, lock: Lock, unpacked_bytes: int) -> ImageDescription:
    require_enforcing(folder)
    predicted = predict(folder)
    return ImageDescription(
        semiopen_version=lock.semiopen_version,
        engine=lock.engine,
        signer=lock.signer,
        files={name: sha256_file(folder / name) for name in BOOT_FILES},
        unpacked_bytes=unpacked_bytes,
        hashes_table=predicted.hashes_table,
        sev_snp=list(predicted.sev_snp),
        tdx=predicted.tdx,
    )


def _differing(image: Path, made: Path) -> list[str] | None:
    """Judged by the other image's files, since nobody vouches for what its description says."""
    if not (image / DESCRIPTION_FILE).exists():
        return None
    return [
        name
        for name in (*BOOT_FILES, DESCRIPTION_FILE)
        if not (image / name).is_file() or sha256_file(image / name) != sha256_file(made / name)
    ]
