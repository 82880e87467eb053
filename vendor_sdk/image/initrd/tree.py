"""An image's files, laid out in a scratch folder so that its programs can be run."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from semiopen.formats.errors import FormatError, SemiOpenError
from semiopen.vendor_sdk.image import recipe

_PLAIN_NAME = re.compile(r"[ -~]{1,1024}")  # The same bytes in every locale.


class Tree:
    """Regular files only. No link is ever made, so no later name can lead out through one."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._origins: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        return sorted(self._origins)

    @property
    def python(self) -> str:
        return str(self.root / recipe.PYTHON)

    def origin(self, name: str) -> str:
        return self._origins[name]

    def add(self, files: Iterable[tuple[str, bytes]], origin: str) -> None:
        for name, data in files:
            if not _PLAIN_NAME.fullmatch(name) or {"", ".", ".."} & set(name.split("/")):
                raise FormatError(f"{origin} holds a file with the unsafe name {name[:200]!r}.")
            path = self.root / name
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    file.write(data)
            except (FileExistsError, NotADirectoryError):
                raise FormatError(f"{origin} holds {name}, whose place is taken.") from None
            if name == recipe.LOADER:
                path.chmod(0o700)
            self._origins[name] = origin

    @contextmanager
    def running(
        self,
        command: Sequence[str | Path],
        *,
        libraries: Sequence[Path] = (),
        environment: Mapping[str, str] | None = None,
        stdin: int | IO[Any] = subprocess.DEVNULL,
        stdout: int | IO[Any] = subprocess.PIPE,
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """Run a program with the image's loader and libraries, and none of our environment."""
        # Relative, since the scratch folder's own name may hold a colon.
        others = (os.path.relpath(folder, self.root) for folder in libraries)
        folders = ":".join((recipe.LIBRARY_FOLDER, *others))
        loader = [str(self.root / recipe.LOADER), "--inhibit-cache", "--library-path", folders]
        try:
            process = subprocess.Popen(
                [*loader, *command],
                cwd=self.root,
                env=environment or {},
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise SemiOpenError(
                f"The image's programs cannot be run in {self.root.parent}: {error.strerror}.",
                "Build on x86-64 Linux, with TMPDIR on a file system that is not noexec.",
            ) from None
        with process:
            try:
                yield process
            except BaseException:
                process.kill()
                raise


def finish(process: "subprocess.Popen[bytes]", failure: str) -> bytes:
    """Wait for a program of the image's, and return its output."""
    output, errors = process.communicate()
    if process.returncode:
        lines = errors.decode(errors="replace").strip().splitlines()
        reason = lines[-1][:400].rstrip(".") if lines else f"exit status {process.returncode}"
        raise SemiOpenError(
            f"{failure}: {reason}.",
            f"Check that the inputs are Debian {recipe.RELEASE}'s, and that TMPDIR has room.",
        )
    return output
