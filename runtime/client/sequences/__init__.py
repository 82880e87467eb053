"""A server's many sequences: sending only their new tokens, to whichever enclaves answer."""

from semiopen.runtime.client.sequences.routing import Sequences
from semiopen.runtime.client.sequences.spans import Span

__all__ = ["Sequences", "Span"]
