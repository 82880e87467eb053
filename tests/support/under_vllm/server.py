"""A real `vllm serve`, and OpenAI's client for it."""

import contextlib
import json
import os
import signal
import subprocess

import httpx2 as httpx
import openai

from support.deployment import free_port
from support.processes import wait_until
from support.under_vllm.releases import HOME, environment

API_KEY = "a key for the tests"


def as_flags(options):
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield json.dumps(value) if isinstance(value, dict) else str(value)


class VllmServer:
    def __init__(self, release, model, log_path, settings, options):
        self.log_path, port = log_path, free_port()
        self.url = f"http://127.0.0.1:{port}"
        options = {"host": "127.0.0.1", "port": port, "api_key": API_KEY, **options}
        with log_path.open("w") as log:
            self.process = subprocess.Popen(
                [HOME / "bin/vllm", "serve", model, *as_flags(options)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=log_path.parent,
                env=environment(release, **settings),
                start_new_session=True,
            )
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=API_KEY, max_retries=0)

    def is_healthy(self):
        assert self.process.poll() is None, self.log_path.read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health").is_success

    def ready(self):
        wait_until(self.is_healthy, 900)
        return self

    def close(self):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
