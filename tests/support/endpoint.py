"""A real `python -m semiopen.serve`, and the `openai` client."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import openai

from support.deployment import free_port
from support.processes import wait_until


def command(model, *arguments):
    return [sys.executable, "-P", "-m", "semiopen.serve", str(model), "--device", "cpu", *arguments]


class Endpoint:
    def __init__(self, model, port, log):
        self.model, self.url, self.log = str(model), f"http://127.0.0.1:{port}", log
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def health(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(f"{self.url}/health", timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def chat(self, messages, stream=False, **options):
        options = {"model": self.model, "max_tokens": 12, "temperature": 0, **options}
        reply = self.client.chat.completions.create(messages=messages, stream=stream, **options)
        if not stream:
            return reply.choices[0].message.content
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)

    def complete(self, prompt, stream=False):
        options = {"model": self.model, "max_tokens": 12, "temperature": 0}
        reply = self.client.completions.create(prompt=prompt, stream=stream, **options)
        return "".join(each.choices[0].text for each in (reply if stream else [reply]))


@contextlib.contextmanager
def serving(model, folder, *arguments, **environment):
    log, port = folder / "serve.log", free_port()
    with log.open("w") as output:
        server = subprocess.Popen(
            command(model, "--host", "127.0.0.1", "--port", str(port), *arguments),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, "HF_HUB_OFFLINE": "1", **environment},
        )
    with contextlib.ExitStack() as stack:
        stack.callback(server.wait, 120)
        stack.callback(server.terminate)
        wait_until(lambda: server.poll() is not None or _listens(port), 300)
        assert server.poll() is None, log.read_text()
        endpoint = Endpoint(model, port, log)
        stack.enter_context(endpoint.client)
        yield endpoint


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
