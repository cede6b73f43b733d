"""Fixtures for writing settings, and for keeping detection away from the default ports."""

import json
import socket

import pytest


@pytest.fixture
def write():
    """Write text, bytes or a JSON value to a path, making its folders."""

    def write(path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture(autouse=True)
def nothing_listens(home, monkeypatch):
    """Point detection's three local addresses at a port that the test holds and does not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{port}")
        monkeypatch.setenv("LLAMA_ARG_PORT", str(port))
        monkeypatch.setenv("LM_STUDIO_API_BASE", f"http://127.0.0.1:{port}/v1")
        yield
