"""uvicorn's HTTP connection, whose class and state are no part of its documented API."""

from collections.abc import Mapping
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol


class HttpConnection(H11Protocol):
    """It takes the keywords with which uvicorn calls the class given as `Config(http=...)`."""

    def is_being_answered(self) -> bool:
        """Whether a whole request has come, and its response is not yet complete."""
        cycle = self.cycle
        return cycle is not None and not cycle.more_body and not cycle.response_complete

    def request_scope(self) -> Mapping[str, Any]:
        """The very dictionary that the application was given, or an empty one before that."""
        return {} if self.cycle is None else self.cycle.scope
