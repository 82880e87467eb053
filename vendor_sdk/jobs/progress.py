"""How long steps report on themselves."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a step's description, the units done and the units in all."""


def silent(step: str, done: int, total: int) -> None:
    pass
