"""A stand-in for the kernel's configfs-tsm files, for `TsmAttester(files=...)`."""

import errno
import os
from dataclasses import dataclass

from semiopen.formats.licensing.key_release import Evidence


@dataclass
class _Entry:
    generation: int = 0
    privlevel: int = 0
    inblob: bytes = b""
    evidence: Evidence | None = None


class FakeTsm:
    """An SEV-SNP guest whose reports `amd` signs. `fields` go to `FakeAmd.evidence`.

    `errors` holds the errnos with which the next reads of outblob fail, and `races` counts the
    requests that another process will write to. These and `fields` may change at any time.
    """

    provider = b"sev_guest\n"

    def __init__(self, amd, *, privlevel_floor=0, **fields):
        self.amd, self.privlevel_floor, self.fields = amd, privlevel_floor, fields
        self.errors, self.races = [], 0
        self.entries = {}

    def mkdir(self, path):
        if path in self.entries:
            raise _error(errno.EEXIST)
        self.entries[path] = _Entry()

    def rmdir(self, path):
        del self.entries[path]

    def write(self, path, data):
        entry = self._entry(path)
        if path.name == "inblob" and len(data) <= 64:
            entry.inblob = data
        elif path.name == "privlevel" and self.privlevel_floor <= int(data) <= 3:
            entry.privlevel = int(data)
        else:
            raise _error(errno.EINVAL)
        entry.generation += 1
        entry.evidence = None

    def read(self, path):
        entry = self._entry(path)
        if path.name == "outblob":
            if self.errors:
                raise _error(self.errors.pop(0))
            if self.races:
                self.races -= 1
                self.write(path.with_name("inblob"), entry.inblob)
        if path.name in ("outblob", "auxblob"):
            if len(entry.inblob) != 64 or entry.privlevel < self.privlevel_floor:
                raise _error(errno.EINVAL)
            entry.evidence = entry.evidence or self._evidence(entry)
            return entry.evidence.report if path.name == "outblob" else entry.evidence.certificates
        return {
            "provider": self.provider,
            "generation": b"%d\n" % entry.generation,
            "privlevel_floor": b"%d\n" % self.privlevel_floor,
        }[path.name]

    def _entry(self, path):
        if path.parent not in self.entries:
            raise _error(errno.ENOENT)
        return self.entries[path.parent]

    def _evidence(self, entry):
        return self.amd.evidence(entry.inblob, **{"vmpl": entry.privlevel} | self.fields)


class FakeTdxTsm(FakeTsm):
    """Answers with a recorded `quote`, whose signature the new report data breaks."""

    provider = b"tdx_guest\n"

    def __init__(self, quote):
        super().__init__(None)
        self.quote = quote

    def _entry(self, path):
        if path.name in ("auxblob", "privlevel", "privlevel_floor"):
            raise _error(errno.ENOENT)
        return super()._entry(path)

    def _evidence(self, entry):
        start = (48 if self.quote[0] == 4 else 54) + 520
        report = self.quote[:start] + entry.inblob + self.quote[start + 64 :]
        return Evidence(tee="tdx", report=report)


def _error(number):
    return OSError(number, os.strerror(number))
