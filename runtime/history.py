"""The path by which a saved cache names these two classes. It can never move."""

from semiopen.runtime.stitching.replay import History, _Call

__all__ = ["History", "_Call"]
