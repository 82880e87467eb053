import dataclasses
import hashlib
import json
import math
import random
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st
from vectors.make_shards import seal_vector

import semiopen
from semiopen.formats.files import sha256_file
from semiopen.formats.package import shard
from semiopen.formats.package.shard import Seal, seal
from semiopen.formats.package.tensor_files import DTYPE_BYTES, TensorSource, TensorSpec
from support.paths import TESTS
from support.spec_reader import SEALED_CHUNK, read_shard

pytestmark = pytest.mark.slow

VECTORS = TESTS / "vectors" / "shard-v1"
INDEX = json.loads((VECTORS / "index.json").read_text())
PACKAGE_ID = "ab" * 16
MIB = 2**20
REFUSED = (semiopen.IntegrityError, semiopen.FormatError)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
shapes = st.one_of(
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from([[MIB - 1], [MIB], [MIB + 1], [MIB // 4, 2]]),
)
layouts = st.dictionaries(
    st.text(min_size=1, max_size=8),
    st.tuples(st.sampled_from(sorted(DTYPE_BYTES)), shapes),
    min_size=1,
    max_size=4,
)


def filled(layout):
    data = random.Random(0).randbytes
    return {
        name: (dtype, shape, data(math.prod(shape) * DTYPE_BYTES[dtype]))
        for name, (dtype, shape) in layout.items()
    }


def seal_tensors(path, tensors):
    sources = [
        TensorSource.from_bytes(TensorSpec(name=name, dtype=dtype, shape=shape), data)
        for name, (dtype, shape, data) in tensors.items()
    ]
    return seal(path, sources, PACKAGE_ID)


def unseal(path, sealed):
    """As if the file were signed as it now stands, so that the shard's own checks are tested."""
    return shard.unseal(path, sealed, sha256_file(path))


def opened(path, sealed):
    return {n: (t.spec.dtype, t.spec.shape, bytes(t.data)) for n, t in unseal(path, sealed).items()}


def vector_seal(case):
    digest = INDEX["cases"][case]["header_sha256"]
    return Seal(INDEX["package_id"], INDEX["seal_id"], digest, bytes.fromhex(INDEX["key"]))


@seeded
@given(layouts)
def test_any_tensors_come_back_through_our_reader_and_the_specs(layout):
    tensors = filled(layout)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shard")
        sealed = seal_tensors(path, tensors)
        assert opened(path, sealed) == tensors
        assert read_shard(path, sealed.key) == tensors


@seeded
@given(layouts, st.sampled_from(["flip", "cut", "append", "insert"]), st.randoms())
def test_any_damage_is_refused(layout, damage, generator):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shard")
        sealed = seal_tensors(path, filled(layout))
        data = bytearray(path.read_bytes())
        at = generator.randrange(len(data))
        if damage == "flip":
            data[at] ^= 1 << generator.randrange(8)
        elif damage == "cut":
            del data[at:]
        else:
            data.insert(at if damage == "insert" else len(data), generator.randrange(256))
        path.write_bytes(data)
        with pytest.raises(REFUSED):
            unseal(path, sealed)


def test_every_byte_of_a_shard_is_protected(tmp_path):
    good = (VECTORS / "good.bin").read_bytes()
    path = tmp_path / "shard"
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(REFUSED):
                unseal(path, vector_seal("good"))


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 2), (0, 3), (2, 5)])
def test_swapped_chunks_are_refused_even_when_their_plaintext_is_equal(tmp_path, first, second):
    path = tmp_path / "shard"
    sealed = seal_tensors(path, dict.fromkeys("ab", ("U8", [3 * MIB], bytes(3 * MIB))))
    data = path.read_bytes()
    start = len(data) - 6 * SEALED_CHUNK
    chunks = [data[start + n * SEALED_CHUNK :][:SEALED_CHUNK] for n in range(6)]
    assert len({chunk[:32] for chunk in chunks}) == 6, "a repeated nonce repeats the key stream"
    chunks[first], chunks[second] = chunks[second], chunks[first]
    path.write_bytes(data[:start] + b"".join(chunks))
    with pytest.raises(semiopen.IntegrityError):
        unseal(path, sealed)


def test_each_seal_has_its_own_key_and_opens_only_its_own_shard(tmp_path):
    tensors = filled({"a": ("F32", [4])})
    first, second = (seal_tensors(tmp_path / name, tensors) for name in "12")
    assert first.key != second.key
    assert first.seal_id != second.seal_id
    assert repr(first.key) not in repr(first)
    for wrong in (second, dataclasses.replace(first, key=second.key)):
        with pytest.raises(semiopen.IntegrityError):
            unseal(tmp_path / "1", wrong)


@pytest.mark.parametrize("case", [case for case in INDEX["cases"] if case != "good"])
def test_each_bad_vector_gives_its_error(case):
    with pytest.raises(semiopen.SemiOpenError) as raised:
        unseal(VECTORS / f"{case}.bin", vector_seal(case))
    assert type(raised.value).__name__ == INDEX["cases"][case]["error"]


def test_the_good_vector_opens_and_is_what_we_write(tmp_path):
    expected = {n: (d, s, bytes.fromhex(data)) for n, (d, s, data) in INDEX["tensors"].items()}
    assert opened(VECTORS / "good.bin", vector_seal("good")) == expected
    assert seal_vector(tmp_path / "shard") == (VECTORS / "good.bin").read_bytes()


def test_a_tensor_over_2_gib_streams_in_bounded_memory(tmp_path):
    size = 2**31 + MIB + 5
    noise = random.Random(1).randbytes(MIB)

    def piece(offset, length):
        return (offset.to_bytes(8, "big") + noise)[:length]

    def read(into, offset):
        into[:] = piece(offset, len(into))

    expected = hashlib.sha256()
    for offset in range(0, size, MIB):
        expected.update(piece(offset, min(MIB, size - offset)))
    path = tmp_path / "shard"
    tracemalloc.start()
    try:
        source = TensorSource(TensorSpec(name="big", dtype="U8", shape=[size]), read)
        sealed = seal(path, [source], PACKAGE_ID)
        assert tracemalloc.get_traced_memory()[1] < 64 * MIB
        data = unseal(path, sealed)["big"].data
        assert size < tracemalloc.get_traced_memory()[1] < size + 64 * MIB
    finally:
        tracemalloc.stop()
        path.unlink(missing_ok=True)
    assert hashlib.sha256(data).digest() == expected.digest()


def test_other_bytes_under_the_same_key_pass_the_tags_and_not_the_signed_digest(tmp_path):
    def write(name, data):
        spec = TensorSpec(name="weights", dtype="U8", shape=[len(data)])
        tensors = [TensorSource.from_bytes(spec, data)]
        return shard._seal(tmp_path / name, tensors, "0" * 32, "1" * 32, bytes(32))

    size = 70 << 20  # Enough that every buffer of the reader is used more than once.
    sealed, signed = write("signed", bytes(size)), sha256_file(tmp_path / "signed")
    assert write("forged", bytes(size - 1) + b"\1") == sealed
    assert unseal(tmp_path / "forged", sealed)["weights"].data[-1] == 1
    for read in (
        shard.unseal,
        shard.authenticate,
        lambda path, *rest: shard.seal_again(path, *rest, path.with_suffix(".again")),
    ):
        read(tmp_path / "signed", sealed, signed)
        with pytest.raises(semiopen.IntegrityError, match="changed after it was signed"):
            read(tmp_path / "forged", sealed, signed)


def test_a_shard_is_compared_with_what_was_meant_to_be_sealed(tmp_path):
    def sources(data, name="weights"):
        return [TensorSource.from_bytes(TensorSpec(name=name, dtype="U8", shape=[len(data)]), data)]

    data, path = random.Random(0).randbytes(2 * MIB + 5), tmp_path / "shard"
    sealed = seal(path, sources(data), PACKAGE_ID)
    shard.authenticate(path, sealed, sha256_file(path), sources(data))
    changed = data[:-1] + bytes([data[-1] ^ 1])
    for other in sources(changed), sources(data[:-1]), sources(data, "other"), []:
        with pytest.raises(semiopen.IntegrityError, match="does not hold what was sealed"):
            shard.authenticate(path, sealed, sha256_file(path), other)
