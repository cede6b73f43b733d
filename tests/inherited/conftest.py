from tests.settings.conftest import nothing_listens  # noqa: F401
