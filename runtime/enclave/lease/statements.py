"""Statements on disk, from before the first attempt to send one until a broker has taken it."""

import contextlib
import errno
import hashlib
import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import read_capped, write_private
from semiopen.formats.licensing.key_release import MAX_MESSAGE_BYTES, Statement
from semiopen.runtime.enclave.lease.grant_sources import PartlyRefusedError, StatementRefusedError

_log = logging.getLogger("semiopen.enclave")

# A statement can overtake its enclave's only request, which is good for as long as its nonce.
_OVERTAKING_SECONDS = 900


@dataclass
class Settlement:
    """What became of the statements that were kept, as counts."""

    sent: int = 0
    refused: int = 0  # The ledger will never take these, so their names now end in `.refused`.
    kept: int = 0
    trouble: str | None = None  # Why some are still kept.


class Outbox:
    """One licence's statements. Processes may share the folder, since a repeat does no harm."""

    def __init__(self, folder: Path, license_id: str) -> None:
        self._folder, self._license_id = folder, license_id

    def keep(self, statement: bytes) -> Path:
        signer = Statement.parse(statement, "The statement").usage.signatures[0].keyid
        name = hashlib.sha256(signer.encode()).hexdigest()[:16]
        path = self._folder / f"{self._license_id}-{name}.json"
        self._require_no_link()
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        write_private(path, statement)
        return path

    def kept(self) -> list[Path]:
        with contextlib.suppress(OSError):
            self._require_no_link()
            return sorted(self._folder.glob(f"{self._license_id}-*.json"))
        return []

    def send_kept(self, send: Callable[[bytes], object], seconds: float = math.inf) -> Settlement:
        """It begins none after `seconds`, and shuffles them so that no slow one always leads."""
        paths, done, give_up = self.kept(), Settlement(), time.monotonic() + seconds
        random.SystemRandom().shuffle(paths)
        for index, path in enumerate(paths):
            if time.monotonic() >= give_up:
                done.kept += len(paths) - index
                break
            try:
                self._send(path, send, done)
            except FileNotFoundError:
                pass  # Another process has sent it.
            except OSError as error:
                done.kept += 1
                done.trouble = f"{path} cannot be used: {error.strerror}."
            except SemiOpenError as error:
                done.kept += len(paths) - index
                done.trouble = str(error)
                break
        return done

    def _require_no_link(self) -> None:
        """The folder may be the host's, and a link could lead to any folder of the VM."""
        if self._folder.is_symlink():
            raise OSError(errno.ELOOP, "A link is in the folder's place", str(self._folder))

    def _send(self, path: Path, send: Callable[[bytes], object], done: Settlement) -> None:
        self._require_no_link()
        try:
            # The folder may be the host's, so nothing but a statement is ever passed on.
            data = read_capped(path, MAX_MESSAGE_BYTES, follow_links=False)
            statement = Statement.parse(data, str(path), is_carried=True)
        except SemiOpenError as error:
            self._set_aside(path, error, done)
            return
        try:
            send(statement.to_bytes())
        except (StatementRefusedError, PartlyRefusedError) as error:  # The next may be taken.
            is_old = abs(time.time() - path.lstat().st_mtime) > _OVERTAKING_SECONDS
            if is_old and isinstance(error, StatementRefusedError):
                self._set_aside(path, error, done)
            else:
                done.kept += 1
                done.trouble = str(error)
            return
        path.unlink(missing_ok=True)
        done.sent += 1

    def _set_aside(self, path: Path, error: SemiOpenError, done: Settlement) -> None:
        aside = path.replace(path.with_suffix(".refused"))
        _log.warning("A statement will not be sent again, and is now %s. %s", aside, error.message)
        done.refused += 1
