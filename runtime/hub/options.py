"""How to fetch from a hub, as one value that is made where a public function is entered."""

from dataclasses import dataclass, field, fields
from typing import Any, Self, TypedDict

from semiopen.formats.files import StrPath


class HubOptions(TypedDict, total=False):
    """The keywords that every function which may fetch takes. They mean what they do in
    transformers, and None stands for the default.
    """

    revision: str | None
    token: str | bool | None
    endpoint: str | None
    cache_dir: StrPath | None
    local_files_only: bool | None
    force_download: bool | None


@dataclass(frozen=True, kw_only=True)
class Hub:
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    endpoint: str | None = None
    cache_dir: StrPath | None = None
    local_files_only: bool | None = None
    force_download: bool | None = None

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> Self:
        """Remove the hub's keywords from among others."""
        return cls(**{each.name: keywords.pop(each.name, None) for each in fields(cls)})
