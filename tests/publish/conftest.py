import socket
import threading
import time
from importlib import import_module

import pytest
from stand_in_hub import TOKEN, StandInHub


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """Point the real client at a stand-in server, with a dummy token and an empty cache."""
    from huggingface_hub import constants
    from transformers.utils import hub as transformers_hub

    server = StandInHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    home = tmp_path_factory.mktemp("hub_home")
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1", f"A test tried to reach {host}."
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_CACHE": str(home / "cache"),
        "HF_TOKEN_PATH": str(home / "token"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    # Clients that were made before the endpoint changed.
    monkeypatch.setattr(import_module("huggingface_hub.hf_api").api, "endpoint", server.url)
    monkeypatch.setattr(transformers_hub, "_hf_api", None, raising=False)
    monkeypatch.setattr(import_module("huggingface_hub.utils._http"), "time", NoWaiting())
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.accepting_commits.set()
    server.shutdown()
    server.server_close()


class NoWaiting:
    """The `time` module, but the client's retries follow each other at once."""

    def __getattr__(self, name):
        return (lambda seconds: None) if name == "sleep" else getattr(time, name)
