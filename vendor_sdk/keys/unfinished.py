"""Seals whose packages may never have got their names.

A seal's key must be stored before its package's hidden folder is renamed, and a kill can fall on
either side of that. So the seal is first stored as unfinished, with that folder's path. It counts
as listed from the instant at which the folder is gone, whether or not anyone lives to say so.
"""

import os

from semiopen.vendor_sdk.keys.records import Catalog, StoreContents


class FinishedView:
    """Gives the same object for the same facts, so that callers may cache by it."""

    def __init__(self) -> None:
        self._last: tuple[Catalog, list[str], Catalog] | None = None

    def of(self, stored: Catalog) -> Catalog:
        finished = [
            seal_id
            for seal_id, each in stored.unfinished.items()
            if each.staging is not None and not os.path.lexists(each.staging)
        ]
        if not finished:
            return stored
        last = self._last
        if last is None or last[0] is not stored or last[1] != finished:
            contents = StoreContents(catalog=stored)
            for seal_id in finished:
                contents = contents.merged(stored.unfinished[seal_id].listing)
            last = self._last = stored, finished, contents.catalog
        return last[2]


def abandoned(contents: StoreContents, seal_id: str) -> StoreContents:
    """The seal stays unlisted even when its folder goes. Its key is kept all the same."""
    catalog = contents.catalog
    entry = catalog.unfinished[seal_id].model_copy(update={"staging": None})
    changed = catalog.model_copy(update={"unfinished": catalog.unfinished | {seal_id: entry}})
    return contents.model_copy(update={"catalog": changed})
