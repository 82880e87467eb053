"""What the broker relies on in uvicorn's private names."""

import asyncio
import socket

import uvicorn

from semiopen.vendor_sdk.compat.uvicorn import HttpConnection


async def states_of_one_request():
    steps, may_answer, connections, states = asyncio.Queue(), asyncio.Event(), [], []

    class Watched(HttpConnection):
        def connection_made(self, transport):
            super().connection_made(transport)
            connections.append(self)
            steps.put_nowait("connected")

    async def app(scope, receive, send):
        while (await receive())["more_body"]:
            steps.put_nowait("part of the body")
        steps.put_nowait("whole request")
        await may_answer.wait()
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})
        steps.put_nowait("answered")

    async def note_state():
        states.append((await steps.get(), connections[0].is_being_answered()))

    config = uvicorn.Config(app, http=Watched, ws="none", lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        with socket.create_connection(listener.getsockname()) as peer:
            await note_state()
            for piece in (b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{", b"}"):
                peer.sendall(piece)
                await note_state()
            may_answer.set()
            await note_state()
        server.should_exit = True
        await serving
    return states


def test_a_connection_is_being_answered_from_its_requests_end_to_its_responses():
    assert asyncio.run(asyncio.wait_for(states_of_one_request(), 60)) == [
        ("connected", False),
        ("part of the body", False),
        ("whole request", True),
        ("answered", False),
    ]
