"""Evidence from SEV-SNP or TDX hardware, through Linux's configfs-tsm."""

import errno
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Protocol

from semiopen.formats.errors import EnclaveError
from semiopen.formats.licensing.key_release import Evidence
from semiopen.formats.tee.hardware_policy import SEV_SNP, TDX

_REPORTS = Path("/sys/kernel/config/tsm/report")
_PROVIDERS = {b"sev_guest": SEV_SNP, b"tdx_guest": TDX}
_REPORT_DATA_BYTES = 64
_MAX_BLOB_BYTES = 64 << 10  # A report and a table of this size still fit into a request.
_RETRY_PAUSES = (0.25, 1.0, 4.0)
# The host throttles SEV-SNP requests, and a TDX quote waits on a service of the host's.
_TRANSIENT = {errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.EIO, errno.ETIMEDOUT}
_ABSENT = (errno.ENOENT, errno.ENXIO)
_FORBIDDEN = (errno.EACCES, errno.EPERM)


class TsmFiles(Protocol):
    """The kernel's report folder. Paths are relative to it, and failures are OSErrors."""

    def mkdir(self, path: PurePath) -> None: ...
    def rmdir(self, path: PurePath) -> None: ...
    def read(self, path: PurePath) -> bytes: ...
    def write(self, path: PurePath, data: bytes) -> None: ...


class KernelFiles:
    def mkdir(self, path: PurePath) -> None:
        (_REPORTS / path).mkdir(0o700)

    def rmdir(self, path: PurePath) -> None:
        (_REPORTS / path).rmdir()

    def read(self, path: PurePath) -> bytes:
        return (_REPORTS / path).read_bytes()

    def write(self, path: PurePath, data: bytes) -> None:
        (_REPORTS / path).write_bytes(data)  # Closes the file, which is what commits the write.


KERNEL_FILES: TsmFiles = KernelFiles()


def tee_answers(files: TsmFiles) -> bool:
    """Whether this process could ask a TEE for reports. The folder alone can exist without one.

    It asks for no report, since the host could make that fail. It says no only where there is no
    driver, or this user may not use it, so an image must load the driver before the enclave starts.
    """
    try:
        with _entry(files) as entry:
            return bool(files.read(entry / "provider").strip())
    except OSError as error:
        return error.errno not in (*_ABSENT, *_FORBIDDEN, errno.EROFS)


@contextmanager
def _entry(files: TsmFiles) -> Iterator[PurePath]:
    entry = PurePath(f"semiopen-{secrets.token_hex(16)}")
    files.mkdir(entry)
    try:
        yield entry
    finally:
        with suppress(OSError):  # A leftover entry harms nothing; a hidden cause would.
            files.rmdir(entry)


class TsmAttester:
    def __init__(self, files: TsmFiles = KERNEL_FILES) -> None:
        self._files = files
        try:
            with _entry(files) as entry:
                provider = files.read(entry / "provider").strip()
        except OSError as error:
            raise _explain(error) from None
        if provider not in _PROVIDERS:
            raise EnclaveError(
                f"This VM's reports come from {provider[:40]!r}, not SEV-SNP or TDX."
            )
        self.tee: str = _PROVIDERS[provider]

    def attest(self, report_data: bytes) -> Evidence:
        if len(report_data) != _REPORT_DATA_BYTES:
            raise EnclaveError(f"Report data has {_REPORT_DATA_BYTES} bytes.")
        pauses = list(_RETRY_PAUSES)
        while True:
            try:
                with _entry(self._files) as entry:
                    return self._request(entry, report_data)
            except OSError as error:
                if error.errno not in _TRANSIENT or not pauses:
                    raise _explain(error) from None
            time.sleep(pauses.pop(0))

    def _request(self, entry: PurePath, report_data: bytes) -> Evidence:
        generation = self._read_number(entry / "generation")
        # Under an SVSM the guest runs above VMPL 0, and the kernel's default would be refused.
        if self.tee == SEV_SNP and (floor := self._read_number(entry / "privlevel_floor")):
            self._files.write(entry / "privlevel", str(floor).encode())
            generation += 1
        self._files.write(entry / "inblob", report_data)
        generation += 1
        report = self._read_blob(entry / "outblob")
        certificates = b""
        if self.tee == SEV_SNP:
            with suppress(FileNotFoundError):
                certificates = self._read_blob(entry / "auxblob")
        if self._read_number(entry / "generation") != generation:
            raise OSError(errno.EBUSY, "Another process wrote to the same request")
        if report_data not in report:
            raise EnclaveError("The kernel's report does not hold the data that it was given.")
        return Evidence(tee=self.tee, report=report, certificates=certificates)

    def _read_number(self, path: PurePath) -> int:
        text = self._files.read(path).strip()
        if not text.isdigit() or len(text) > 20:
            raise EnclaveError(f"The kernel's {path.name} file does not hold a number.")
        return int(text)

    def _read_blob(self, path: PurePath) -> bytes:
        blob = self._files.read(path)
        if len(blob) > _MAX_BLOB_BYTES:
            raise EnclaveError(f"The kernel's {path.name} is over {_MAX_BLOB_BYTES:,} bytes.")
        return blob


def _explain(error: OSError) -> EnclaveError:
    if error.errno in _ABSENT:
        return EnclaveError(
            f"This machine offers no hardware attestation at {_REPORTS}.",
            "It takes an SEV-SNP or TDX guest with Linux 6.7 or later, configfs mounted, "
            "and the sev-guest or tdx-guest driver loaded.",
        )
    if error.errno in _FORBIDDEN:
        return EnclaveError(f"This user may not ask for a report at {_REPORTS}.", "Run as root.")
    if error.errno == errno.ENOTTY:
        return EnclaveError(
            "The kernel's driver has wiped its key for attestation, as it does after a request "
            "has timed out.",
            "Restart the VM. It can get no more reports until then.",
        )
    hint = "The host may be throttling requests or, for TDX, lack a quote generation service."
    return EnclaveError(
        f"The kernel gave no attestation report: {error.strerror}.",
        hint if error.errno in _TRANSIENT else None,
    )
