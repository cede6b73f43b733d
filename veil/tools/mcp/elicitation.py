"""A server's questions to the user, put one field at a time through the asker of the call that is running."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from mcp import types
from referencing import Registry

from veil.core.asking import Postponed, Question
from veil.core.messages import JsonObject
from veil.core.tools import ToolContext
from veil.core.wording import one_line

FIELDS = 50
TRIES = 3

_DECLINE = "Decline"
_BOOLEANS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


class _Declined(Exception):
    pass


class Elicitation:
    """The questions of one request to a server. Its clock stands still while the user has one."""

    def __init__(
        self, server: str, context: ToolContext | None, clock: anyio.CancelScope, redact: Callable[[str], str]
    ) -> None:
        self.notes: list[str] = []
        """For the model: what was declined because nobody could be asked."""
        self._server, self._context, self._clock, self._redact = server, context, clock, redact
        self._turn, self._asking = anyio.Lock(), anyio.CancelScope()
        self._over = False

    def withdraw(self) -> None:
        """The request has ended. Before 2026-07-28, a server's question is not cancelled along with it."""
        self._over = True
        self._asking.cancel()

    async def answer(self, params: types.ElicitRequestParams) -> types.ElicitResult:
        async with self._turn:
            left, self._clock.deadline = self._clock.deadline - anyio.current_time(), math.inf
            self._asking = anyio.CancelScope()
            try:
                with self._asking:
                    if not self._over:
                        return types.ElicitResult(action="accept", content=await self._fill(params))
                return types.ElicitResult(action="cancel")
            except _Declined:
                return types.ElicitResult(action="decline")
            finally:
                self._clock.deadline = anyio.current_time() + left

    async def _fill(self, params: types.ElicitRequestParams) -> JsonObject | None:
        message = params.message[:10_000]
        if isinstance(params, types.ElicitRequestURLParams):
            await self._confirm(f"{message}\n\nOpen this address, and then answer: {params.url}", "Done")
            return None
        fields = params.requested_schema.get("properties") or {}
        if not fields:
            await self._confirm(message, "Accept")
            return {}
        if len(fields) > FIELDS:
            self.notes.append(f"[The server asked for more than {FIELDS} fields, so Veil declined.]")
            raise _Declined
        filled: JsonObject = {}
        for name, field in fields.items():
            required = name in (params.requested_schema.get("required") or ())
            if (value := await self._field(message, name, field, required)) is not None:
                filled[name] = value
        if not filled:  # which is also how an editor reports that its form was closed
            raise _Declined
        return filled

    async def _confirm(self, text: str, yes: str) -> None:
        answer = (await self._ask(text, (yes,))).casefold()
        if answer not in (yes.casefold(), "ok") and not _BOOLEANS.get(answer):
            raise _Declined

    async def _field(self, message: str, name: str, field: JsonObject, required: bool) -> Any:
        """None if it is left empty. A default is only offered, since no answer must never count as a yes."""
        choices = _choices(field.get("items") or field)
        options = ["Yes", "No"] if field.get("type") == "boolean" else list(choices)
        if not options and field.get("default") not in (None, ""):
            options = [str(field["default"])]
        hints = [
            *([] if required else ["optional"]),
            *(["several, with commas between them"] if field.get("type") == "array" else []),
        ]
        label = ": ".join(filter(None, (field.get("title") or name, field.get("description"))))[:1000]
        text, fault = f"{message}\n\n{label}" + (f" ({'; '.join(hints)})" if hints else ""), ""
        for _ in range(TRIES):
            answer = await self._ask(text + fault, tuple(options[:100]))
            if not answer:
                break
            value = _value(answer, field, choices)
            error = best_match(Draft202012Validator(field, registry=Registry()).iter_errors(value))
            if error is None:
                return value
            fault = f"\n\nThat does not fit: {one_line(error.message, 200)}."
        if required or answer:
            raise _Declined
        return None

    async def _ask(self, text: str, options: tuple[str, ...]) -> str:
        context = self._context
        if context is not None and context.asker is not None:
            asked = self._redact(f"The MCP server {self._server} asks: {text}")
            # A server waits with its call half done, so the turn cannot be put aside until an answer comes.
            with suppress(Postponed):
                answer = await context.asker.ask(Question(context.call_id, asked, (*options, _DECLINE)))
                if answer.strip().casefold() == _DECLINE.casefold():
                    raise _Declined
                return answer.strip()
        self.notes.append(f"[Nobody is there to answer the server, so Veil declined: {one_line(text, 1000)}]")
        raise _Declined


def _choices(field: JsonObject) -> dict[str, Any]:
    """The values of an enum, by the titles that the user sees."""
    if titled := field.get("oneOf") or field.get("anyOf"):
        return {str(each.get("title") or each["const"]): each["const"] for each in titled if "const" in each}
    values = field.get("enum") or ()
    return dict(zip(map(str, field.get("enumNames") or values), values, strict=False))


def _value(answer: str, field: JsonObject, choices: dict[str, Any]) -> Any:
    """The answer in the field's type. One that is not of it stays as it is, for the check to name."""
    spellings = {str(key).casefold(): value for title, value in choices.items() for key in (value, title)}
    match field.get("type"):
        case "boolean":
            return _BOOLEANS.get(answer.casefold(), answer)
        case "array":
            parts = [answer] if answer.casefold() in spellings else map(str.strip, answer.split(","))
            return [spellings.get(part.casefold(), part) for part in parts if part]
        case "number" | "integer":
            with suppress(ValueError, OverflowError):
                if math.isfinite(float(answer)):
                    return json.loads(answer)
    return choices.get(answer, spellings.get(answer.casefold(), answer))
