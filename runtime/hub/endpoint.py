"""Reaching a Hugging Face hub, with a token that goes to that endpoint alone.

huggingface_hub is imported only where it is needed, since local folders do without it.
"""

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from semiopen.formats.errors import SemiOpenWarning, SourceError
from semiopen.formats.wire.connection_file import is_loopback
from semiopen.runtime.compat.huggingface_hub import watch_requests

LOG_IN = "Run `hf auth login`, or set HF_TOKEN."

_TIMEOUTS = {"connect": 20.0, "read": 600.0, "write": 600.0}


@dataclass(frozen=True)
class HubAccess:
    """An endpoint, and the token that may go there and nowhere else."""

    endpoint: str
    token: str | None = field(repr=False)

    @classmethod
    def resolve(cls, endpoint: str | None, token: str | bool | None) -> "HubAccess":
        """Fills in the client's defaults: HF_ENDPOINT, and HF_TOKEN or the saved login."""
        from huggingface_hub import constants, errors
        from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

        endpoint = (endpoint or constants.ENDPOINT).rstrip("/")
        origin = _origin(endpoint)
        # The URL is not repeated, since it may hold a password.
        if origin is None or re.search(r"[@?#\s]", endpoint):
            raise SourceError(
                "The hub's endpoint is not a plain http or https URL.",
                "Write it as https://hub.example.com or https://example.com/prefix.",
            )
        try:
            secret = (get_token_to_send(token) or "").strip()
        except (errors.LocalTokenNotFoundError, errors.OIDCError):
            raise SourceError("No hub token was found.", LOG_IN) from None
        # The HTTP library would quote a malformed header in its error.
        if not re.fullmatch(r"[!-~]*", secret):
            raise SourceError("The hub token holds a space or a character that no token has.")
        if secret and origin[0] == "http" and not is_loopback(origin[1]):
            message = f"The hub token travels unencrypted to {endpoint}. Use https."
            warnings.warn(message, SemiOpenWarning, stacklevel=2)
        return cls(endpoint, secret or None)

    @property
    def client_options(self) -> dict[str, Any]:
        return {"endpoint": self.endpoint, "token": self.token or False}

    @contextlib.contextmanager
    def confined(self) -> Iterator[None]:
        """Every call to the client belongs inside this."""
        watch_requests(_guard)
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.remove(self)

    def describe(self, error: BaseException) -> str:
        """What went wrong, as a clause that holds neither the token nor a signed URL."""
        causes = _causes(error)
        if (response := failed_response(error)) is not None:
            said = response.headers.get("X-Error-Message")
            is_own = _origin(str(response.url)) == _origin(self.endpoint)
            text = (
                f"{self.endpoint if is_own else response.url.host} answered {response.status_code}"
            )
            text += f" ({said})" if said else f" for {response.url.path}" * is_own
        elif _is_network_failure(error):
            text = f"{self.endpoint} cannot be reached ({causes[-1]})"
        elif isinstance(causes[-1], OSError):
            text = str(causes[-1])
        else:
            text = f"{self.endpoint} did not answer as a hub does ({causes[-1]})"
        return self.scrubbed(text)

    def scrubbed(self, text: str) -> str:
        text = text.replace(self.token, "<token>") if self.token else text
        return re.sub(r"\?\S+", "", " ".join(text.split()))[:400].rstrip(".")


def client_failures() -> tuple[type[Exception], ...]:
    """All that the client raises for a failed request or a reply of the wrong shape."""
    import httpx2

    malformed = (ValueError, KeyError, TypeError, AttributeError, httpx2.InvalidURL)
    return (httpx2.HTTPError, OSError, RuntimeError, *malformed)


def failed_response(error: BaseException) -> Any:
    """The HTTP response behind `error`, or None."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def failed_status(error: BaseException) -> int | None:
    return getattr(failed_response(error), "status_code", None)


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *(_causes(error.__cause__) if error.__cause__ else [])]


def _is_network_failure(error: BaseException) -> bool:
    import httpx2

    return any(isinstance(cause, httpx2.TransportError) for cause in _causes(error))


def is_outage(error: BaseException) -> bool:
    status = failed_status(error)
    return _is_network_failure(error) if status is None else status == 429 or status >= 500


def _origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        usual_port = {"http": 80, "https": 443}[parts.scheme]
        return (parts.scheme, parts.hostname, parts.port or usual_port) if parts.hostname else None
    except (KeyError, ValueError):
        return None


_in_use: list[HubAccess] = []


def _guard(request: Any) -> None:
    """Sees each request of the client, redirects included. Does nothing outside `confined`.

    The client would send the token to any LFS verify URL or next page that a hub names, and on a
    redirect to huggingface.co. It would also ask its default hub for a list of coding agents.
    """
    if not (accesses := list(_in_use)):
        return
    if request.url.path.endswith("/api/agent-harnesses"):
        raise ConnectionRefusedError("This request is not part of any transfer.")
    sent = request.headers.get("Authorization")
    owners = [access for access in accesses if access.token and sent == f"Bearer {access.token}"]
    if owners and _origin(str(request.url)) not in {_origin(each.endpoint) for each in owners}:
        del request.headers["Authorization"]
    # Most of the client's calls would wait for a silent server forever.
    given = request.extensions.get("timeout", {})
    limits = {phase: given.get(phase) or seconds for phase, seconds in _TIMEOUTS.items()}
    request.extensions["timeout"] = given | limits
