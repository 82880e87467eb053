"""How a server's process logs and stops. Light on imports, since `semiopen --help` loads it."""

import contextlib
import logging
import re
import signal
from collections.abc import Iterator

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Text may quote a peer, a file or a model, none of which may drive a terminal."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def one_line(value: object) -> str:
    """Nor may it forge a line of a log or a table."""
    return harmless(str(value)).replace("\n", " ")


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return one_line(super().format(record))


TIMED_LINES = _OneLine("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")


@contextlib.contextmanager
def until_stopped(shows_time: bool = True) -> Iterator[None]:
    """Log to standard error, and take SIGTERM, like Ctrl-C, as the way to stop in good order."""
    handler = logging.StreamHandler()
    handler.setFormatter(TIMED_LINES if shows_time else _OneLine())
    logger = logging.getLogger("semiopen")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # A closed terminal, unless under nohup.
        signal.signal(signal.SIGHUP, _stop_at_hangup)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def _stop_at_hangup(*_: object) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The shell and the kernel each send one.
    raise KeyboardInterrupt
