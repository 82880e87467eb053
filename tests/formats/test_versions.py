"""A document is written so that the oldest release which could understand it can read it."""

import importlib
import json
import pkgutil

import pytest

import semiopen
from semiopen.formats.documents import Document, Record, since


class OldLimit(Record):
    tokens: int


class Old(Document):
    FORMAT = "example"
    limits: dict[str, list[OldLimit]]


class NewLimit(OldLimit):
    hours: int | None = since(3, None)


class New(Document):
    FORMAT, VERSION = "example", 3
    limits: dict[str, list[NewLimit]]
    brokers: list[str] = since(2, [])


def document(hours=None, **fields):
    return New(limits={"a": [NewLimit(tokens=5, hours=hours)]}, **fields)


def test_without_new_content_the_bytes_are_the_old_writers():
    old = Old(limits={"a": [OldLimit(tokens=5)]}).to_bytes()
    assert document().to_bytes() == document(brokers=[]).to_bytes() == old
    assert New.parse(old, "It") == document()


@pytest.mark.parametrize(
    ("new", "version"),
    [(document(brokers=["b"]), 2), (document(hours=0), 3), (document(1, brokers=["b"]), 3)],
)
def test_new_content_at_any_depth_raises_the_version_just_far_enough(new, version):
    fields = json.loads(new.to_bytes())
    assert fields["format_version"] == version
    assert New.from_fields(fields, "It") == new
    with pytest.raises(semiopen.NewerFormatError, match=f"version {version}"):
        Old.from_fields(fields, "It")
    with pytest.raises(semiopen.FormatError, match=f"version {version - 1} lacks"):
        New.from_fields(fields | {"format_version": version - 1}, "It")


def test_each_format_reads_every_version_that_it_can_write():
    for module in pkgutil.walk_packages(semiopen.formats.__path__, "semiopen.formats."):
        importlib.import_module(module.name)
    semiopen.AuditReport, semiopen.KeyStore, semiopen.Licensing  # noqa: B018  # The vendor's formats.

    def documents(kind):
        return [each for child in kind.__subclasses__() for each in (child, *documents(child))]

    assert {New, semiopen.Manifest, semiopen.AuditReport} < set(documents(Document))
    for kind in documents(Document):
        schema = kind.model_json_schema()
        records = (schema, *schema.get("$defs", {}).values())
        added = [f.get("since", 1) for each in records for f in each.get("properties", {}).values()]
        assert max(added, default=1) <= kind.VERSION, kind
