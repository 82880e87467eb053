"""Every parser of untrusted bytes outside the hardware evidence, each with a good input.

A parser may raise SemiOpenError, or ConnectionError for a frame cut short, and nothing else.
"""

import contextlib
import io

import numpy as np

from semiopen import SemiOpenError
from semiopen.formats.licensing import key_release
from semiopen.formats.licensing.license import LicenseFile, Terms
from semiopen.formats.package import signature as oms
from semiopen.formats.package.manifest import Manifest
from semiopen.formats.package.tensor_files import parse_header
from semiopen.formats.signing import PublicKey
from semiopen.formats.wire import frames
from semiopen.formats.wire.connection_file import ConnectionFile, parse_address
from semiopen.runtime.process.framing import receive_frame, send_frame
from support.paths import TESTS

_SAMPLES = TESTS / "vectors"

# Protocol 2, as it was released. Never change these.
RAGGED_STEP = (
    b'{"dtype":"bfloat16","sequences":[{"length":2,"past":null},{"length":1,"past":'
    b'{"state":"abababababababababababababababab","rows":[0],"length":7}}],'
    b'"release":["cdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcd"]}'
)
RAGGED_BODY = bytes.fromhex("05000000 02010000 09000000")
RAGGED_REPLY = (
    b'{"problem":null,"state":null,"sequences":['
    b'{"problem":null,"state":"efefefefefefefefefefefefefefefef"},'
    b'{"problem":{"code":"state_gone","message":"Gone.","hint":null},"state":null}],'
    b'"status":null,"notices":{}}'
)


class _Stream(io.BytesIO):
    recv_into = io.BytesIO.readinto
    sendall = io.BytesIO.write


def _read_step(data):
    header, body = receive_frame(_Stream(data), 1 << 16)
    frames.decode_tokens(frames.Step.parse(header, "It"), body)


def _read_ragged_step(header):
    frames.decode_ragged_ids(frames.parse_step(header, 2), bytearray(RAGGED_BODY))


def _step_frame():
    step = frames.Step(
        dtype="float32",
        batch=2,
        length=3,
        has_positions=True,
        has_padding=True,
        past=frames.Past(state="ab" * 16, rows=[0, 1], length=2),
        keep=True,
        release=[],
    )
    ints, stream = np.ones((2, 3), np.int32), _Stream()
    send_frame(stream, step, frames.encode_tokens(ints, ints, np.ones((2, 5), bool)))
    return stream.getvalue()


def _read_shard_header(data):
    parse_header(data[: 8 + int.from_bytes(data[:8], "little")], len(data), "It")


def _read_request(data):
    claims = key_release.Request.parse(data, "It").claims
    return claims.request_sha256, PublicKey.load(claims.enclave_key, "It")


def _read_answer(data, root):
    if granted := key_release.Answer.parse(data, "It").granted:
        granted.open(root)


def parsers():
    def sample(name):
        return (_SAMPLES / "release-0.1" / name).read_bytes()

    root = Manifest.parse(sample("package/semiopen.json"), "It").root
    terms = LicenseFile.parse(sample("license.json"), "It").terms.unverified_payload
    return {
        "step": (_read_step, _step_frame()),
        "ragged step": (_read_ragged_step, RAGGED_STEP),
        "ragged reply": (lambda data: frames.Reply.parse(data, "It"), RAGGED_REPLY),
        "shard": (_read_shard_header, (_SAMPLES / "shard-v1/good.bin").read_bytes()),
        "manifest": (lambda data: Manifest.parse(data, "It").root, sample("package/semiopen.json")),
        "signature": (lambda data: oms.signed_digests(data, root), sample("package/model.sig")),
        "terms": (lambda data: Terms.parse(data, "It"), terms),
        "request": (_read_request, sample("request.json")),
        "answer": (lambda data: _read_answer(data, root), sample("answer.json")),
        "statement": (
            lambda data: key_release.Statement.parse(data, "It"),
            sample("statement.json"),
        ),
        "connection": (
            lambda data: [parse_address(a) for a in ConnectionFile.parse(data, "It").addresses],
            sample("enclave.json"),
        ),
    }


def try_parser(parser, data):
    with contextlib.suppress(SemiOpenError, ConnectionError):
        parser(data)
        return True
    return False
