import pytest

from tests.tools.calling import Caller


@pytest.fixture
def call(children):
    return Caller(children)
