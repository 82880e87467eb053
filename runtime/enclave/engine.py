"""The path by which a saved cache names this class. It can never move."""

from semiopen.formats.wire.frames import Tokens

__all__ = ["Tokens"]
