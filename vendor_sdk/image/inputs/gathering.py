"""Choosing an image's packages from a folder, and keeping checked copies of them."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from semiopen.formats.errors import IntegrityError, SemiOpenWarning, SourceError
from semiopen.formats.files import copy_hashing, open_regular, sha256_file
from semiopen.vendor_sdk.image import recipe
from semiopen.vendor_sdk.image.inputs.lock import LOCK_FILE, Lock
from semiopen.vendor_sdk.image.inputs.packages import Deb, Wheel, open_deb, open_wheel
from semiopen.vendor_sdk.image.inputs.pins import TORCH, TORCH_HINT, Pin, pins_for, runs_in_image

_Package = TypeVar("_Package", Deb, Wheel)

_COPY_AGAIN = "Copy the whole folder again, byte for byte."
_ADD_OR_FETCH = "Add what is missing, or leave out --inputs to fetch everything."


@dataclass(frozen=True)
class Inputs:
    debs: Mapping[str, Deb]  # By the recipe's names.
    wheels: Mapping[str, Wheel]
    digests: Mapping[str, str]  # By file name.


def gather(source: Path, lock: Lock | None, engine: recipe.Engine, kept: Path) -> Inputs:
    """Copy what `engine` needs into `kept`. The build reads only these copies."""
    # macOS leaves a hidden companion, with the same ending, beside each file that it copies.
    paths = sorted(
        path
        for path in source.iterdir()
        if path.suffix in (".deb", ".whl") and not path.name.startswith(".")
    )
    if lock is not None:
        _check_lock(source, paths, lock)
    pins = pins_for(engine)
    debs = _choose_debs(source, [open_deb(path) for path in paths if path.suffix == ".deb"])
    wheels = _choose_wheels(
        source, [open_wheel(path) for path in paths if path.suffix == ".whl"], pins
    )
    chosen: list[Deb | Wheel] = [*debs.values(), *wheels.values()]
    if unused := sorted({*paths} - {package.path for package in chosen}):
        names = _some([path.name for path in unused])
        warnings.warn(f"The image has no use for {names}.", SemiOpenWarning, stacklevel=2)

    digests = {}
    for package in chosen:
        with open_regular(package.path) as file:
            digest = copy_hashing(file.fileno(), kept / package.file_name)
        if lock is not None and digest != lock.packages[package.path.name]:
            raise IntegrityError(f"{package.path} changed as it was read.", _COPY_AGAIN)
        digests[package.file_name] = digest
    for name, wheel in wheels.items():
        if digests[wheel.file_name] not in pins[name].digests:
            raise IntegrityError(
                f"{wheel.path} does not have the hash that this semiopen pins for {pins[name]}.",
                "Fetch it again.",
            )
    return Inputs(
        {name: replace(deb, path=kept / deb.file_name) for name, deb in debs.items()},
        {name: replace(wheel, path=kept / wheel.file_name) for name, wheel in wheels.items()},
        dict(sorted(digests.items())),
    )


def _check_lock(source: Path, paths: Sequence[Path], lock: Lock) -> None:
    present = {path.name for path in paths}
    if missing := sorted(lock.packages.keys() - present):
        raise IntegrityError(f"{source} lacks {_some(missing)}, which its lock lists.", _COPY_AGAIN)
    on_purpose = f"To build from other packages on purpose, remove {LOCK_FILE} from a copy."
    if extra := sorted(present - lock.packages.keys()):
        raise IntegrityError(
            f"{source} holds {_some(extra)}, which its lock does not list.", on_purpose
        )
    if changed := [path.name for path in paths if sha256_file(path) != lock.packages[path.name]]:
        raise IntegrityError(
            f"In {source}, {_some(changed)} changed after the lock was written.",
            f"{_COPY_AGAIN} {on_purpose}",
        )


def _choose_debs(source: Path, found: Sequence[Deb]) -> dict[str, Deb]:
    offered = defaultdict(list)
    for deb in found:
        # The package that is really called KERNEL holds no kernel.
        if deb.architecture in ("amd64", "all") and deb.name != recipe.KERNEL:
            is_kernel = recipe.KERNEL_BUILD.fullmatch(deb.name)
            offered[recipe.KERNEL if is_kernel else deb.name].append(deb)
    needed = sorted((recipe.KERNEL, *recipe.FIRMWARE, *recipe.SYSTEM))
    if missing := [name for name in needed if name not in offered]:
        names = ", ".join(missing).replace(recipe.KERNEL, f"the kernel behind {recipe.KERNEL}")
        raise SourceError(
            f"{source} lacks these Debian packages for amd64: {names}.", _ADD_OR_FETCH
        )
    return {name: _only(source, offered[name]) for name in needed}


def _choose_wheels(
    source: Path, found: Sequence[Wheel], pins: Mapping[str, Pin]
) -> dict[str, Wheel]:
    usable = list(filter(runs_in_image, found))
    offered = {
        name: [wheel for wheel in usable if (wheel.name, wheel.version) == (name, pin.version)]
        for name, pin in sorted(pins.items())
    }
    if missing := [name for name, wheels in offered.items() if not wheels]:
        raise SourceError(
            f"{source} lacks these wheels for the image's Python, "
            f"{'.'.join(map(str, recipe.PYTHON_VERSION))} on x86-64: "
            f"{', '.join(str(pins[name]) for name in missing)}.",
            TORCH_HINT if missing == [TORCH] else _ADD_OR_FETCH,
        )
    return {name: _only(source, wheels) for name, wheels in offered.items()}


def _only(source: Path, packages: Sequence[_Package]) -> _Package:
    if len(packages) > 1:
        names = " and ".join(package.path.name for package in packages)
        raise SourceError(f"{source} holds {names}, and an image takes one.", "Keep only one.")
    return packages[0]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
