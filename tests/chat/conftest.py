import pytest

from tests.support import configure
from veil.testing import ScriptedModel


@pytest.fixture
def model():
    """The only provider, `local`, in the default permission mode. It echoes until it is given a script."""
    with ScriptedModel(lambda seen: f"Heard {seen.prompt[:40]}.") as model:
        configure("default", providers={"local": model.provider(context_window=25_000)})
        yield model
