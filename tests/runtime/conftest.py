from contextlib import ExitStack

import pytest

from tests.support import configure
from veil.testing import ScriptedModel, script


@pytest.fixture
def chain():
    """`a, b = chain(replies, replies)` serves one scripted model each, as the providers a, b and so on.

    `replies` is a list or a function. `engines` gives their types, and `a={...}` more of a's settings.
    """
    with ExitStack() as stack:

        def serve(*scripts, engines=(), mode="bypassPermissions", **settings):
            models, providers = [], {}
            for index, replies in enumerate(scripts):
                name, engine = "abcd"[index], engines[index] if engines else "openai"
                models.append(
                    stack.enter_context(ScriptedModel(replies if callable(replies) else script(*replies)))
                )
                providers[name] = models[-1].provider(engine, **settings.pop(name, {}))
            configure(mode, providers=providers, **settings)
            return models

        yield serve
