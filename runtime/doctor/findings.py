"""What an examination reports."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from semiopen.formats.errors import SemiOpenError

Subject = Literal["install", "package", "license", "broker", "enclave", "tee"]


@dataclass(frozen=True)
class Finding:
    """One thing that `doctor` saw. A problem would stop a load, and a warning would not."""

    subject: Subject
    status: Literal["ok", "warning", "problem"]
    message: str
    hint: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    """All that `doctor` saw, in the order of its examination."""

    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """None of the findings is a problem."""
        return all(finding.status != "problem" for finding in self.findings)


@dataclass(frozen=True)
class Notes:
    """Adds findings on one subject to a shared list."""

    subject: Subject
    findings: list[Finding]

    def ok(self, message: str) -> None:
        self.findings.append(Finding(self.subject, "ok", message))

    def warning(self, message: str, hint: str | None = None) -> None:
        self.findings.append(Finding(self.subject, "warning", message, hint))

    def problem(self, message: str, hint: str | None) -> None:
        self.findings.append(Finding(self.subject, "problem", message, hint))

    @contextmanager
    def catching(self, hint: str) -> Iterator[None]:
        """An error ends the block and becomes a problem. `hint` is for one that brings none."""
        try:
            yield
        except SemiOpenError as error:
            self.problem(error.message, error.hint or hint)
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            self.problem(f"{place}{error.strerror or error}.", hint)
