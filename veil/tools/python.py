"""Tools made of users' typed Python functions."""

import importlib
import inspect
import json
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from hashlib import sha256
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import anyio
from pydantic import Field, PydanticUserError, create_model
from pydantic_core import to_jsonable_python

from veil.core.errors import SettingsError, ToolError, UsageError
from veil.core.messages import JsonObject
from veil.core.tools import Output, Tool, ToolContext, ToolSpec
from veil.tools.function import NAME_LENGTH, Arguments, check, parameters_of


def from_function(function: Callable[..., Any]) -> Tool:
    """A tool with the function's name, docstring and parameters. Raises `UsageError` if it cannot be one.

    A synchronous function runs in a thread. The model gets a string as it is, any other value as JSON,
    and an exception as an error result.
    """
    name = getattr(function, "__name__", "")
    if not callable(function) or not re.fullmatch(rf"[A-Za-z_][A-Za-z0-9_-]{{0,{NAME_LENGTH - 1}}}", name):
        raise UsageError(
            f"{function!r} cannot be a tool. Give a function whose name has at most {NAME_LENGTH} "
            "ASCII letters, digits and underscores."
        )
    try:
        return _PythonTool(function)
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0].partition(". Set `")[0]
        raise UsageError(f"The parameters of {name} cannot be described in JSON Schema: {reason}") from None


class _PythonTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parameters = list(inspect.signature(function, eval_str=True).parameters.values())
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"{function.__name__} is a generator. A tool must return its result.")
        # Numbered fields with aliases, since pydantic keeps names such as `json` and `_id` to itself.
        fields: dict[str, Any] = {f"p{index}": _field(each) for index, each in enumerate(self._parameters)}
        self._model = create_model(function.__name__, __base__=Arguments, **fields)
        description = inspect.getdoc(function) or function.__name__
        self.spec = ToolSpec(function.__name__, description, parameters_of(self._model), "unknown")

    def validate(self, arguments: JsonObject) -> JsonObject:
        check(self._model, arguments, self.spec.name)
        return arguments

    async def preview(self, arguments: JsonObject, context: ToolContext) -> str | None:
        return None

    async def run(self, arguments: JsonObject, context: ToolContext) -> Output:
        checked = check(self._model, arguments, self.spec.name)
        pairs = [(each, value) for each, (_, value) in zip(self._parameters, checked, strict=True)]
        call = partial(
            self._function,
            *(value for each, value in pairs if each.kind is each.POSITIONAL_ONLY),
            **{each.name: value for each, value in pairs if each.kind is not each.POSITIONAL_ONLY},
        )
        try:
            result = await anyio.to_thread.run_sync(call, abandon_on_cancel=True)
            if inspect.isawaitable(result):  # calling an async function runs none of it
                result = await result
            if not isinstance(result, str):
                result = json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)
        except ToolError:
            raise
        except (Exception, SystemExit) as error:
            raise ToolError(f"{type(error).__name__}: {error}") from error
        return Output(result)


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(f"{parameter} has no fixed name")
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[kind, Field(alias=parameter.name)], default


def load(reference: str, root: Path) -> Tool:
    """The tool that `file.py:name` or `module:name` refers to. Raises `SettingsError`."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise SettingsError(f"python_tools: write {reference!r} as file.py:name or module:name.")
    try:
        with redirect_stdout(sys.stderr):  # stdout is for results
            is_file = source.endswith(".py")
            module = (
                _run_file(root / Path(source).expanduser()) if is_file else importlib.import_module(source)
            )
        if not hasattr(module, name):
            raise UsageError(f"{source} has no function named {name}.")
        return from_function(getattr(module, name))
    except (Exception, SystemExit) as error:
        reason = error if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        raise SettingsError(f"python_tools: {reference} cannot be loaded. {reason}") from error


def _run_file(path: Path) -> ModuleType:
    """Once in a process. It can import the files beside it, which never shadow an installed module."""
    name = f"veil_tools_{sha256(bytes(path.resolve())).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
