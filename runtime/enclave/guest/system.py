"""What an init system would do: mounts, drivers, the console, and waiting for devices."""

import ctypes
import errno
import os
import time
from pathlib import Path

from semiopen.runtime.enclave.guest.layout import DRIVER_FOLDER

_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT = 1, 2, 4, 8, 32
_DATA_ONLY = _NO_SUID | _NO_DEVICES | _NO_EXEC
_FINIT_MODULE = 313
_RESTART = 0x01234567
_DEVICE_SECONDS = 30
# Without an account or a home, libraries that keep a cache fail on import.
_ENVIRONMENT = {"HOME": "/tmp", "USER": "root"}  # noqa: S108

_libc = ctypes.CDLL(None, use_errno=True)


def prepare() -> None:
    os.environ.clear()
    os.environ.update(_ENVIRONMENT)
    _mount("devtmpfs", "/dev", _NO_SUID | _NO_EXEC)
    _mount("proc", "/proc")
    _mount("sysfs", "/sys")
    _mount("tmpfs", "/run", options="size=100%,mode=700")
    _mount("tmpfs", "/tmp", options="size=64m")  # noqa: S108
    os.symlink("/proc/self/fd", "/dev/fd")  # The TLS key is loaded through it.
    os.dup2(os.open("/dev/null", os.O_RDONLY), 0)
    for driver in sorted(DRIVER_FOLDER.iterdir()):
        _load(driver)
    # From here on, a TEE's driver that did not load never will, so a simulated run gets no report.
    Path("/proc/sys/kernel/modules_disabled").write_text("1")
    _mount("configfs", "/sys/kernel/config")
    _mount("rootfs", "/", _REMOUNT | _READ_ONLY | _NO_SUID)
    _silence_kernel()


def await_device(pattern: str) -> Path | None:
    """Drivers find their devices in the background. `pattern` is relative to the root."""
    deadline = time.monotonic() + _DEVICE_SECONDS
    while (found := min(Path("/").glob(pattern), default=None)) is None:
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    return found


def halt() -> None:
    """With no ACPI there is no power-off. QEMU ends at a restart, and the memory's key with it."""
    _libc.reboot(_RESTART)


def _mount(kind: str, target: str, flags: int = _DATA_ONLY, options: str = "") -> None:
    name = kind.encode()
    if _libc.mount(name, target.encode(), name, ctypes.c_ulong(flags), options.encode()):
        raise _last_error(target)


def _load(driver: Path) -> None:
    with driver.open("rb") as file:
        has_failed = _libc.syscall(_FINIT_MODULE, file.fileno(), b"", 0)
    # At most one of the two TEEs' drivers finds its hardware.
    if has_failed and ctypes.get_errno() != errno.ENODEV:
        raise _last_error(str(driver))


def _silence_kernel() -> None:
    """The host can provoke a stall or an oops, whose report holds the enclave's registers."""
    Path("/proc/sys/kernel/printk").write_text("0")  # Not even an oops raises this level.
    for switch in Path("/sys/class/tty").glob("ttyS*/console"):
        switch.write_text("N")
    if Path("/proc/consoles").read_text():
        raise OSError(errno.EBUSY, "The kernel still has a console", "/proc/consoles")


def _last_error(path: str) -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
