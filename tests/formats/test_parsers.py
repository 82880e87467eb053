"""Seeded damage to each parser's input. The inputs are samples that every release must read."""

import json

import pytest
from hypothesis import given, settings, strategies as st

from support.parsers import parsers, try_parser

PARSERS = parsers()
JSON_PARSERS = [name for name, (_, good) in PARSERS.items() if good.startswith(b"{")]

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
odd_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=9),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("name", PARSERS)
def test_the_sample_is_read_and_half_of_it_is_not(name):
    parser, good = PARSERS[name]
    assert try_parser(parser, good)
    assert not try_parser(parser, good[: len(good) // 2])


@pytest.mark.parametrize("name", PARSERS)
@seeded
@given(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4))
def test_damaged_bytes_raise_only_our_errors(name, where, removed, inserted):
    parser, good = PARSERS[name]
    at = int(where * len(good))
    damaged = good[:at] + inserted + good[at + removed :]
    assert try_parser(parser, damaged) or damaged != good


@pytest.mark.parametrize("name", JSON_PARSERS)
@seeded
@given(st.data(), odd_values)
def test_any_value_in_any_field_raises_only_our_errors(name, data, value):
    parser, good = PARSERS[name]
    fields = json.loads(good)
    options = list(places(fields))
    holder, key = options[data.draw(st.integers(0, len(options) - 1))]
    holder[key] = value
    assert try_parser(parser, json.dumps(fields).encode()) or repr(fields) != repr(json.loads(good))
