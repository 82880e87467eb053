"""Serving the sealed layers to clients that hold the access token, a thread for each."""

import contextlib
import hmac
import socket
import ssl
import threading
from typing import NoReturn

from semiopen.formats.errors import EnclaveError, SemiOpenError
from semiopen.formats.frames import (
    MAX_STEP_BODY_BYTES,
    PROTOCOL_VERSION,
    Hello,
    Login,
    Problem,
    Reply,
    Step,
    receive_frame,
    send_frame,
)
from semiopen.formats.release import SignedGrant
from semiopen.runtime.enclave.engine import Engine
from semiopen.runtime.enclave.session import Session, StateStore

_LOGIN_SECONDS = 10


class Server:
    def __init__(
        self,
        engine: Engine,
        states: StateStore,
        tls: ssl.SSLContext,
        granted: SignedGrant,
        access_token: str,
    ) -> None:
        self._engine = engine
        self._states = states
        self._tls = tls
        self._granted = granted
        self._access_token = access_token.encode()
        self._computing = threading.Lock()

    def serve(self, listener: socket.socket) -> NoReturn:
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=self._attend, args=(connection,), daemon=True).start()

    def _attend(self, connection: socket.socket) -> None:
        connection.settimeout(_LOGIN_SECONDS)
        session = Session(self._engine, self._states)
        with (
            contextlib.suppress(OSError),
            contextlib.closing(session),
            self._tls.wrap_socket(connection, server_side=True) as client,
        ):
            try:
                self._admit(client)
                client.settimeout(None)
                while True:
                    self._answer_step(client, session)
            except SemiOpenError as error:
                send_frame(client, Reply(problem=Problem.from_error(error)))

    def _admit(self, client: ssl.SSLSocket) -> None:
        send_frame(client, Hello(protocols=[PROTOCOL_VERSION], granted=self._granted))
        login = Login.parse(receive_frame(client, 0)[0], "The login")
        if not hmac.compare_digest(login.access_token.encode(), self._access_token):
            raise EnclaveError("The enclave refused the access token.")
        if login.protocol != PROTOCOL_VERSION:
            raise EnclaveError(f"The enclave speaks only protocol {PROTOCOL_VERSION}.")
        send_frame(client, Reply())

    def _answer_step(self, client: ssl.SSLSocket, session: Session) -> None:
        # A bad frame ends the connection, whose place in the stream is lost; a bad step does not.
        header, body = receive_frame(client, MAX_STEP_BODY_BYTES)
        try:
            step = Step.parse(header, "The step")
            with self._computing:
                output, state = session.step(step, body)
        except SemiOpenError as error:
            send_frame(client, Reply(problem=Problem.from_error(error)))
        else:
            send_frame(client, Reply(state=state), output)
