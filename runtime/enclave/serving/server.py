"""Serving the sealed layers to clients that hold the access token, a thread for each."""

import contextlib
import hmac
import logging
import socket
import ssl
import threading
from collections import Counter

from semiopen.formats.errors import EnclaveError, SemiOpenError, StateGoneError
from semiopen.formats.protocols import STEP_PROTOCOLS, Choice, agree
from semiopen.formats.wire.frames import (
    MAX_STEP_BODY_BYTES,
    Hello,
    Login,
    Outcome,
    Past,
    RaggedStep,
    Reply,
    Status,
    parse_step,
)
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.enclave.lease.key_request import Identity
from semiopen.runtime.enclave.lease.leasing import Leasing
from semiopen.runtime.enclave.serving.session import Answer, Resources, Session
from semiopen.runtime.process.framing import receive_frame, send_frame
from semiopen.runtime.process.sockets import Lobby, hang_up, tune

_log = logging.getLogger("semiopen.enclave")

_LOGIN_SECONDS = 10
_FRAME_SECONDS = 60


class Server:
    def __init__(
        self, resources: Resources, identity: Identity, leasing: Leasing, access_token: str
    ) -> None:
        self._resources = resources
        self._identity = identity
        self._leasing = leasing
        self._access_token = access_token.encode()
        self._lobby = Lobby()
        self._lock = threading.Lock()
        self._clients: set[ssl.SSLSocket] = set()
        self.events: Counter[str] = Counter()

    def status(self) -> Status:
        manifest = self._identity.package.manifest
        return Status(
            name=manifest.name,
            version=manifest.version,
            package_id=manifest.package_id,
            seal_id=manifest.seal_id,
            tee=self._identity.attester.tee,
            engine=self._resources.engine.name,
            clients=len(self._clients),
            cache_bytes=self._resources.states.nbytes,
            replays=self.events["replays"],
            replayed_tokens=self.events["replayed_tokens"],
            **self._leasing.meter.status_fields(),
        )

    def attend(self, connection: socket.socket) -> None:
        """Serve one connection until it ends. Nothing that it sends can raise here."""
        with contextlib.suppress(OSError), connection:
            tune(connection)
            connection.settimeout(_LOGIN_SECONDS)
            with self._identity.tls.context.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            ) as client:
                try:
                    self._converse(client)
                except SemiOpenError as error:
                    send_frame(client, Reply(problem=Problem.from_error(error)))
                except OSError:
                    raise
                except Exception as error:  # Its words could quote a client's tokens.
                    _log.error("A client was dropped after a %s.", type(error).__name__)
                finally:
                    with self._lock:
                        self._clients.discard(client)

    def hang_up_all(self) -> None:
        with self._lock:
            for client in self._clients:
                hang_up(client)

    def _converse(self, client: ssl.SSLSocket) -> None:
        with self._lobby.waiting(client):
            client.do_handshake()
            protocol = self._admit(client)
        with contextlib.closing(Session(self._resources)) as session:
            while True:
                self._answer_step(client, session, protocol)

    def _admit(self, client: ssl.SSLSocket) -> int:
        """The protocol that the client chose."""
        if self._leasing.granted is None:
            raise EnclaveError("The enclave has no grant.")
        send_frame(client, Hello(protocols=[*STEP_PROTOCOLS], granted=self._leasing.granted))
        header = receive_frame(client, 0, _LOGIN_SECONDS)[0]
        agree("enclave", STEP_PROTOCOLS, "client", [Choice.parse(header, "The login").protocol])
        login = Login.parse(header, "The login")
        with self._lock:
            if refusal := self._refusal(login):
                self.events["refused_logins"] += 1
                raise refusal
            status = self.status()
            self._clients.add(client)
        send_frame(client, Reply(status=status, notices=status.notices))
        return login.protocol

    def _refusal(self, login: Login) -> EnclaveError | None:
        if not hmac.compare_digest(login.access_token.encode(), self._access_token):
            return EnclaveError(
                "The enclave refused the access token.", "Use its current connection file."
            )
        if len(self._clients) >= (most := self._resources.limits.clients):
            return EnclaveError(f"The enclave has its limit of {most} clients already.")
        return None

    def _answer_step(self, client: ssl.SSLSocket, session: Session, protocol: int) -> None:
        # A bad frame ends the connection, whose place in the stream is lost; a bad step does not.
        header, body = receive_frame(client, MAX_STEP_BODY_BYTES, _FRAME_SECONDS, may_idle=True)
        with contextlib.ExitStack() as until_sent:
            output, state, outcomes, problem, past = memoryview(b""), None, None, None, None
            try:
                step = parse_step(header, protocol)
                if isinstance(step, RaggedStep):
                    answers = until_sent.enter_context(session.ragged_step(step, body))
                    output, outcomes = self._end_to_end(step, answers)
                else:
                    past = step.past
                    output, state = until_sent.enter_context(session.step(step, body))
            except SemiOpenError as error:
                problem = self._problem(error, past)
            with self._lock:
                self.events["refused_steps" if problem else "steps"] += 1
            client.settimeout(_FRAME_SECONDS)
            notices = self._leasing.meter.notices()
            reply = Reply(problem=problem, state=state, sequences=outcomes, notices=notices)
            send_frame(client, reply, output)

    def _end_to_end(
        self, step: RaggedStep, answers: list[Answer | SemiOpenError]
    ) -> tuple[memoryview, list[Outcome]]:
        outputs, outcomes = [], []
        for each, answer in zip(step.sequences, answers, strict=True):
            if isinstance(answer, SemiOpenError):
                outcomes.append(Outcome(problem=self._problem(answer, each.past)))
            else:
                outputs.append(answer[0])
                outcomes.append(Outcome(state=answer[1]))
        answers.clear()  # The joined copy is all that a slow reader holds.
        return outputs[0] if len(outputs) == 1 else memoryview(b"".join(outputs)), outcomes

    def _problem(self, error: SemiOpenError, past: Past | None) -> Problem:
        if past and isinstance(error, StateGoneError):
            with self._lock:
                self.events.update(replays=1, replayed_tokens=len(past.rows) * past.length)
        return Problem.from_error(error)
