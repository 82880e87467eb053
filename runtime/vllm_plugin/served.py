"""Which package is served: checked by the process that starts vLLM, and passed to the others."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from semiopen.formats.errors import IntegrityError
from semiopen.formats.package.signed import open_package
from semiopen.runtime.packages.opening import LoadOptions, OpenedPackage

_KEY = "semiopen"


@dataclass(frozen=True)
class Served:
    folder: str
    manifest_sha256: str
    fine_tune_sha256: str | None

    @classmethod
    def describing(cls, package: OpenedPackage) -> Self:
        signed, derived = package.signed, package.derived
        return cls(str(signed.folder), signed.manifest_sha256, derived.sha256 if derived else None)

    @classmethod
    def by(cls, vllm_config: Any) -> Self:
        return cls(**vllm_config.additional_config[_KEY])

    def record_in(self, vllm_config: Any) -> None:
        """This part of the config also goes into the key of vLLM's cache of compiled graphs."""
        vllm_config.additional_config = {**vllm_config.additional_config, _KEY: asdict(self)}

    def reopen(self) -> OpenedPackage:
        """On another machine, or later, the same path could hold something else."""
        package = OpenedPackage(open_package(Path(self.folder)), LoadOptions.read())
        if self.describing(package) != self:
            raise IntegrityError(
                f"{self.folder} is not the package that vLLM was started with.",
                "Put the same files at that path on every machine, and start it again.",
            )
        return package
