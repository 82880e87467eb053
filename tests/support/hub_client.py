"""Keeping the hub client away from the developer's token and cache, and from other hosts."""

import contextlib
import socket
import types

import pytest
from huggingface_hub import close_session, constants
from huggingface_hub.utils import _detect_agent, _http

from support.hub import LoopbackHub


@contextlib.contextmanager
def isolated_client(folder):
    """Here and in child processes. Fails if anything is sent to the default hub or a remote host.

    A decoy stands in for the default hub, and is the proxy for every host but the loopback one.
    """
    real_lookup, remote_hosts = socket.getaddrinfo, []

    def lookup(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            remote_hosts.append(host)
            raise socket.gaierror(f"{host} is out of bounds")
        return real_lookup(host, *arguments, **options)

    with LoopbackHub() as decoy, pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", lookup)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE"):
            patch.delenv(name, raising=False)
        for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET"):
            patch.delenv(name, raising=False)
        patch.setenv("HF_HOME", str(folder))
        patch.setenv("HF_ENDPOINT", decoy.url)
        for scheme, value in {"http": decoy.url, "https": decoy.url, "no": "127.0.0.1"}.items():
            patch.setenv(f"{scheme}_proxy", value)
            patch.setenv(f"{scheme.upper()}_PROXY", value)
        # The client read the environment when it was imported.
        for name, value in {
            "ENDPOINT": decoy.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": decoy.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_TOKEN_PATH": str(folder / "token"),
            "AGENT_HARNESSES_PATH": str(folder / "harnesses.json"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": False,
            "HF_HUB_DISABLE_XET": True,
        }.items():
            patch.setattr(constants, name, value)
        patch.setattr(_detect_agent, "_registry", None)
        patch.setattr(_http, "time", types.SimpleNamespace(sleep=lambda seconds: None))
        close_session()
        try:
            yield
        finally:
            close_session()
    assert not decoy.requests, [request.path for request in decoy.requests]
    assert remote_hosts == []
