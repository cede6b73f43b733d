"""Paths in the settings, as people type them."""

import pytest

from veil.core.errors import EngineError
from veil.settings.providers import ClaudeProvider
from veil.store.database import locate
from veil_engines.claude import launch
from veil_engines.codex import binary


@pytest.mark.parametrize("find", [lambda path: launch.binary(ClaudeProvider(path=path)), binary.find])
def test_a_clis_path_may_start_with_a_dot_or_an_unknown_user(find, project):
    (project / "sh").touch(0o700)
    assert str(find("./sh")) == str(project / "sh")
    with pytest.raises(EngineError, match="There is no program at"):
        find("~nobody-has-this-name/bin/cli")


def test_a_database_under_an_unknown_user_is_a_path_like_any_other(home):
    url = locate("sqlite:///~nobody-has-this-name/veil.db", home)
    assert url.database == str(home / "~nobody-has-this-name/veil.db")
