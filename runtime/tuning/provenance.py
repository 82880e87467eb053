"""Marking an adapter with the package it was tuned on, and refusing weights from another.

Two versions of a model have the same keys and shapes, so nothing else would notice.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from semiopen.formats.errors import WrongPackageError
from semiopen.formats.package.derived import PACKAGE_PREFIX
from semiopen.formats.package.manifest import Manifest
from semiopen.runtime.compat.peft import add_when_saved

_MARK = "semiopen"


@dataclass(frozen=True)
class Provenance:
    package: Manifest
    allows_others: bool

    def check_adapter(self, config: Any) -> None:
        """One with no mark, as from the vendor's whole model, passes."""
        mapping = getattr(config, "auto_mapping", None)
        mark = mapping.get(_MARK) if isinstance(mapping, dict) else None
        if isinstance(mark, dict):
            label = f"{mark.get('name')} {mark.get('version')}"
            self._require(mark.get("package_id"), f"The adapter was tuned on {label[:400]}")

    def check_names(self, names: Iterable[str]) -> None:
        """A resuming Trainer offers every file in the index, and the stem's names its package."""
        for name in names:
            if name.startswith(PACKAGE_PREFIX):
                package_id = name.removeprefix(PACKAGE_PREFIX)
                self._require(package_id, "The checkpoint was tuned on another package")

    def mark_when_saved(self, config: Any) -> None:
        mark = {name: getattr(self.package, name) for name in ("name", "version", "package_id")}
        add_when_saved(config, {_MARK: mark})

    def _require(self, package_id: object, origin: str) -> None:
        own = self.package
        if package_id != own.package_id and not self.allows_others:
            raise WrongPackageError(
                f"{origin} (package {str(package_id)[:32]}), but this model is {own.name} "
                f"{own.version} (package {own.package_id}).",
                "This model may be partly changed, so load it again: from the package that was "
                "tuned, or to use these weights anyway, with allow_other_package=True.",
            )
