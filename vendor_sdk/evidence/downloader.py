"""Bounded, polite requests to the chip makers' services. Nothing they return is trusted."""

import email.utils
import queue
import threading
import time
import urllib.parse
import urllib.request
from collections import defaultdict
from dataclasses import dataclass

import httpx2

from semiopen.formats.errors import SourceError

MAX_BYTES = 1 << 20
_ATTEMPTS = 3
_DEFAULT_PAUSE = 10.0
_MAX_PAUSE = 3600.0
# Forged evidence can name any chip, so outcomes are remembered, but only so many.
_REMEMBER_SECONDS = 60.0
_MAX_REMEMBERED = 64


@dataclass(frozen=True)
class Services:
    amd: str = "https://kdsintf.amd.com"
    intel: str = "https://api.trustedservices.intel.com"
    intel_root_crl: str = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der"
    seconds: float = 20.0  # For all the downloads of one appraisal, waits included.


@dataclass(frozen=True)
class Download:
    status: int
    headers: httpx2.Headers
    body: bytes


class Downloader:
    """Makes one request to a host at a time, and none while that host has asked for a pause."""

    def __init__(self, services: Services) -> None:
        self.services = services
        self._lock = threading.Lock()
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._paused_until: dict[str, float] = {}
        self._recent: dict[str, tuple[float, Download | str]] = {}

    def new_deadline(self) -> float:
        return time.monotonic() + self.services.seconds

    def get(self, url: str, deadline: float) -> Download:
        host = urllib.parse.urlsplit(url).netloc
        with self._lock:
            turn = self._turns[host]
        if not turn.acquire(timeout=_seconds_until(deadline)):
            raise SourceError(f"Other downloads from {host} took too long.")
        try:
            outcome = self._recall(url)
            if outcome is None:
                outcome = self._request_politely(url, host, deadline)
                self._remember(url, outcome)
        finally:
            turn.release()
        if isinstance(outcome, str):
            raise SourceError(f"The download from {host} failed: {outcome}.")
        if outcome.status != 200:
            raise SourceError(f"The download from {host} failed: HTTP {outcome.status}.")
        return outcome

    def _recall(self, url: str) -> Download | str | None:
        with self._lock:
            until, outcome = self._recent.get(url, (0.0, None))
        return outcome if time.monotonic() < until else None

    def _remember(self, url: str, outcome: Download | str) -> None:
        with self._lock:
            self._recent.pop(url, None)
            self._recent[url] = (time.monotonic() + _REMEMBER_SECONDS, outcome)
            if len(self._recent) > _MAX_REMEMBERED:
                del self._recent[next(iter(self._recent))]

    def _request_politely(self, url: str, host: str, deadline: float) -> Download | str:
        for _ in range(_ATTEMPTS):
            pause = _seconds_until(self._paused_until.get(host, 0.0))
            if pause and pause >= _seconds_until(deadline):
                break
            time.sleep(pause)
            outcome = _request_by(deadline, url)
            if isinstance(outcome, str) or outcome.status not in (429, 503):
                return outcome
            self._paused_until[host] = time.monotonic() + _retry_after(outcome)
        pause = _seconds_until(self._paused_until[host])
        raise SourceError(f"{host} is limiting requests; try again in {pause:.0f} seconds.")


def _request_by(deadline: float, url: str) -> Download | str:
    """In a thread, since socket timeouts bound neither name lookup nor headers that trickle."""
    outcomes: queue.SimpleQueue[Download | str] = queue.SimpleQueue()
    threading.Thread(target=lambda: outcomes.put(_request(url, deadline)), daemon=True).start()
    try:
        return outcomes.get(timeout=_seconds_until(deadline))
    except queue.Empty:
        return "timed out"


def _request(url: str, deadline: float) -> Download | str:
    """The download, or why there is none."""
    try:
        with _client(url, deadline) as client, client.stream("GET", url) as response:
            body = b""
            # Raw, since a small compressed answer could unpack to any size.
            for chunk in response.iter_raw() if response.status_code == 200 else ():
                body += chunk
                if len(body) > MAX_BYTES:
                    return f"the answer is over {MAX_BYTES:,} bytes"
                if not _seconds_until(deadline):
                    return "timed out"
            return Download(response.status_code, response.headers, body)
    except httpx2.ProtocolError:
        return "the answer is not valid HTTP"
    except (httpx2.HTTPError, OSError) as error:
        return str(error)
    except (httpx2.InvalidURL, ImportError, ValueError):
        # These may quote the proxy's password, and the reason travels to the customer.
        return "the proxy's address cannot be used"


def _client(url: str, deadline: float) -> httpx2.Client:
    # Left to itself, httpx2 would fail on a SOCKS address in all_proxy, even beside https_proxy.
    scheme, host, *_ = urllib.parse.urlsplit(url)
    proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    return httpx2.Client(
        transport=httpx2.HTTPTransport(proxy=proxy),
        headers={"Accept-Encoding": "identity"},
        follow_redirects=False,
        timeout=_seconds_until(deadline) + 1,
    )


def _retry_after(download: Download) -> float:
    value = download.headers.get("retry-after", "").strip()
    try:
        if value.isdigit():
            seconds = float(value)
        else:
            seconds = email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    except (ValueError, OverflowError):
        return _DEFAULT_PAUSE
    return min(max(seconds, 0.0), _MAX_PAUSE)


def _seconds_until(moment: float) -> float:
    return max(moment - time.monotonic(), 0.0)
