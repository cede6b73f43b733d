import tempfile

import pytest

from tests.external.native_uis import User
from tests.external.terminal import Tmux


@pytest.fixture
def tmux():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        tmux = Tmux(f"{folder}/socket")
        yield tmux
        tmux("kill-server")


@pytest.fixture
def user(tmux):
    with User(tmux) as user:
        yield user
