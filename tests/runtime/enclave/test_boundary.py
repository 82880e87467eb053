"""A running enclave, spoken to directly."""

import dataclasses
import json
import socket
import ssl
import struct
import threading

import numpy as np
import pytest

import semiopen
from semiopen.formats.signing import SigningKey
from semiopen.formats.wire.frames import Hello, Past, Reply, Tokens
from semiopen.runtime.client.connection import Connection
from semiopen.runtime.client.steps import make_step
from semiopen.runtime.enclave.lease.tls import new_identity
from semiopen.runtime.process.framing import receive_frame, send_frame
from support.tiny import VOCABULARY


@pytest.fixture(params=["torch", "onnx"])
def model(request, vendor_home):
    return request.getfixturevalue(f"{request.param}_model")


@pytest.fixture
def endpoint(model):
    return model._stitch.boundary.locator.endpoints()[0]


@pytest.fixture
def connection(endpoint):
    connection = Connection(endpoint)
    yield connection
    connection.close()


def call(connection, ids=((5, 6),), past=None, dtype="float32"):
    step, body = make_step(Tokens(np.array(ids), None, None), dtype, past, True, [])
    return connection.step(step, body, 1 << 20)


def send_raw(connection, fields, body):
    header = json.dumps(fields).encode()
    connection._socket.sendall(struct.pack(">IQ", len(header), len(body)) + header + body)
    return Reply.parse(receive_frame(connection._socket, 1 << 20)[0], "Reply")


def test_a_wrong_access_token_is_refused(endpoint):
    with pytest.raises(semiopen.EnclaveError, match="refused the access token"):
        Connection(dataclasses.replace(endpoint, access_token="guess"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"package_id": "00" * 16}, "another package"),
        ({"seal_id": "00" * 16}, "another seal"),
        ({"license_id": "00" * 16}, "another licence"),
        ({"tee": "sev-snp"}, "another kind of TEE"),
        ({"root": SigningKey.generate().public}, "is signed by key"),
    ],
)
def test_the_client_checks_the_grant(endpoint, change, named):
    expected = dataclasses.replace(endpoint.expected, **change)
    with pytest.raises(semiopen.SemiOpenError, match=named):
        Connection(dataclasses.replace(endpoint, expected=expected))


def test_a_server_that_replays_a_real_grant_is_told_nothing(endpoint, tmp_path_factory):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with context.wrap_socket(socket.socket(socket.AF_UNIX)) as real:
        real.connect(endpoint.address.removeprefix("unix:"))
        hello = Hello.parse(receive_frame(real, 0)[0], "Hello")
    path, heard = str(tmp_path_factory.mktemp("s") / "s"), []

    def impersonate():
        with new_identity().context.wrap_socket(listener.accept()[0], server_side=True) as client:
            send_frame(client, hello)
            heard.append(client.recv(1024))

    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        thread = threading.Thread(target=impersonate)
        thread.start()
        with pytest.raises(semiopen.EnclaveError, match="another TLS certificate"):
            Connection(dataclasses.replace(endpoint, address=f"unix:{path}"))
        thread.join()
    assert heard == [b""]


@pytest.mark.parametrize("token", [-1, VOCABULARY, 987_654_321])
def test_a_token_outside_the_vocabulary_is_refused_without_quoting_it(connection, token):
    reply, output = call(connection, [[5, token]])
    assert reply.problem.message == "A token id is outside the vocabulary of 259."
    assert not output
    assert len(call(connection)[1]) == 2 * 32 * 4


@pytest.mark.parametrize(
    ("change", "body"),
    [
        ({"dtype": "float64"}, bytes(8)),
        ({"inputs_embeds": [[0.5]]}, bytes(8)),
        ({"batch": 0}, b""),
        ({"batch": 4096, "length": 2**20}, b""),
        ({}, bytes(7)),
        ({"has_padding": True}, bytes(8) + struct.pack("<2f", 0.5, 0.5)),
    ],
)
def test_a_malformed_step_is_refused_and_the_connection_lives(connection, change, body):
    step, _ = make_step(Tokens(np.array([[0, 0]]), None, None), "float32", None, False, [])
    assert send_raw(connection, step.model_dump() | change, body).problem
    assert send_raw(connection, step.model_dump(), bytes(8)).problem is None


def test_an_oversized_frame_is_refused_before_its_body_is_sent(connection):
    connection._socket.sendall(struct.pack(">IQ", 2, 2**40))
    reply = Reply.parse(receive_frame(connection._socket, 0)[0], "Reply")
    assert "past the limit" in reply.problem.message


def test_a_state_serves_only_its_own_client_rows_and_dtype(connection, endpoint):
    state = call(connection)[0].state
    own = Past(state=state, rows=[0], length=2)
    assert call(connection, past=own)[0].problem is None
    for past in (Past(state=state, rows=[1], length=2), Past(state=state, rows=[0], length=3)):
        assert "does not have" in call(connection, past=past)[0].problem.message
    assert "filled in float32" in call(connection, past=own, dtype="float16")[0].problem.message
    other = Connection(endpoint)
    assert call(other, past=own)[0].problem.code == "state_gone"
    other.close()
