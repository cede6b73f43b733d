"""Veil: one conversation, any engine. Its Python interface is the names here, in `veil.plugin` and in
`veil.testing`.

Each name here is imported when it is first used, since every `veil` command starts by importing this package.
"""

TYPE_CHECKING = False  # importing `typing` alone takes a tenth of the time of `veil --help`
if TYPE_CHECKING:
    from veil.api.names import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from veil import cli` asks for the attribute before it imports the module.
        from importlib.util import find_spec

        if name == "__all__" or not (name.startswith("_") or find_spec(f"veil.{name}")):
            from veil.api import names

            if name == "__all__" or name in names.__all__:
                return getattr(names, name)
        raise AttributeError(f"module 'veil' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
