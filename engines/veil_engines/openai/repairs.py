"""The forms that a request can take, and the search for one that a server accepts.

No list of servers or of their wordings could stay right behind gateways. So a refused request is sent again
with the repairs that fit what it holds, and a wording only chooses which comes first.
"""

import copy
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce
from operator import or_
from typing import Literal, Protocol, Self

from pydantic import TypeAdapter, ValidationError

from veil.core import images
from veil.core.engine import Brief
from veil.core.errors import EngineError
from veil.core.events import Said
from veil.core.messages import Image, Message, Part, Text, ToolCall, ToolResult
from veil.core.strict import StrictSchemaError, subschemas
from veil.core.tools import ToolSpec
from veil_engines.openai.failures import RequestRefused

MAX_TRIALS = 8
"""Requests after the one that was refused, in one step."""

Quirk = Literal[
    "pad_reasoning",
    "no_reasoning",
    "pad_signatures",
    "plain_ids",
    "alternate_roles",
    "small_images",
    "whole_schemas",
    "no_output_schema",
]

_SMALL_SIDE = 1568
_QUIRKS: dict[Quirk, str] = {
    "pad_reasoning": "gives every reply a reasoning_content",
    "no_reasoning": "sends no reasoning back",
    "pad_signatures": "marks other models' calls as unsigned",
    "plain_ids": "shortens the ids of calls",
    "alternate_roles": "makes the roles alternate",
    "small_images": f"scales images down to {_SMALL_SIDE} px",
    "whole_schemas": "fills in what tools' schemas leave open",
    "no_output_schema": "states the output schema only in the prompt",
}
_OPTIONS = (
    "stream_options",
    "cache_control",
    "session_id",
    "prompt_cache_key",
    "include",
    "summary",
    "phase",
)
"""What Veil adds to a request unasked, and can do without."""
_NO_IMAGE = "[An image is left out here, because the server refused it.]"
_PLAIN_ID = re.compile(r"[a-zA-Z0-9]{9}")
_RARE_KEYWORDS = re.compile(r'"(\$ref|anyOf|oneOf|allOf|not|if|const|patternProperties|prefixItems)":')
_IMAGE_WORDS = r"image|vision|multi-?modal|pixel"
_REASONING_WORDS = r"reasoning_content|reasoning_details|thinking_blocks|\breasoning\b(?!\.)"
_SCHEMA_WORDS = r"schema|parameters|function_declarations"


@dataclass(frozen=True, slots=True)
class RequestForm:
    """How requests differ from the usual for one model. A repair is a form too, and `|` adds it."""

    api: Literal["chat", "responses"] | None = None
    quirks: frozenset[Quirk] = frozenset()
    omitted: frozenset[str] = frozenset()
    """Of `_OPTIONS`."""
    refused_tools: frozenset[str] = frozenset()
    images_from: int = 0
    """Messages before this `seq` go without their images. A later image gets its own chance."""
    reasoning_from: int = 0

    def __or__(self, other: Self) -> "RequestForm":
        return RequestForm(
            other.api or self.api,
            self.quirks | other.quirks,
            self.omitted | other.omitted,
            self.refused_tools | other.refused_tools,
            max(self.images_from, other.images_from),
            max(self.reasoning_from, other.reasoning_from),
        )

    def store_in(self, said: Said) -> Said:
        """Each reply carries the form, so it reaches only this model, and follows forks and rewinds."""
        if self == _USUAL:
            return said
        stored = _adapter().dump_python(self, mode="json", exclude_defaults=True)
        return replace(said, opaque=(said.opaque or {}) | {"form": stored})

    @staticmethod
    def stored_in(history: Sequence[Message]) -> "RequestForm":
        for message in reversed(history):
            if message.opaque and "form" in message.opaque:
                with suppress(ValidationError):  # of a later release: it is found again by trial
                    form = _adapter().validate_python(message.opaque["form"])
                    return replace(form, images_from=min(form.images_from, message.seq))
        return _USUAL

    def keeps_reasoning(self, message: Message) -> bool:
        return message.seq >= self.reasoning_from and "no_reasoning" not in self.quirks

    def tools(self, tools: Sequence[ToolSpec]) -> list[ToolSpec]:
        kept = [tool for tool in tools if tool.name not in self.refused_tools]
        return list(map(_with_whole_schema, kept)) if "whole_schemas" in self.quirks else kept

    def messages(self, history: Sequence[Message]) -> list[Message]:
        """The history as it is sent. Scaling an image for the first time is slow."""
        messages = list(history)
        if self.images_from or self.quirks & {"small_images", "plain_ids"}:
            messages = [
                replace(m, parts=tuple(self._part(part, m.seq) for part in m.parts)) for m in messages
            ]
        return _merged(messages) if "alternate_roles" in self.quirks else messages

    def changes(self) -> list[str]:
        """In words that follow "Veil now"."""
        api = {"chat": "uses Chat Completions", "responses": "uses the Responses API", None: ""}[self.api]
        words = [
            api and f'{api} ("api": "{self.api}" in its settings saves the refused request)',
            *(_QUIRKS[quirk] for quirk in sorted(self.quirks)),
            *(f"leaves out {option}" for option in sorted(self.omitted)),
            *(f"leaves out the tool {name}" for name in sorted(self.refused_tools)),
            "leaves out the images so far" if self.images_from else "",
            "leaves out the reasoning so far" if self.reasoning_from else "",
        ]
        return list(filter(None, words))

    def _part(self, part: Part, seq: int) -> Part:
        match part:
            case Image() if seq < self.images_from:
                return Text(_NO_IMAGE)
            case Image() if "small_images" in self.quirks:
                return _small(part)
            case ToolCall():
                return replace(part, id=self._id(part.id))
            case ToolResult() if part.images and seq < self.images_from:
                return ToolResult(self._id(part.call_id), f"{part.text}\n{_NO_IMAGE}".strip())
            case ToolResult():
                shown = tuple(map(_small, part.images)) if "small_images" in self.quirks else part.images
                return replace(part, call_id=self._id(part.call_id), images=shown)
        return part

    def _id(self, id: str) -> str:
        if "plain_ids" not in self.quirks or _PLAIN_ID.fullmatch(id):
            return id
        digest = hashlib.sha256(id.encode(errors="replace")).digest()
        return "".join("0123456789abcdefghijklmnopqrstuvwxyz"[byte % 36] for byte in digest[:9])


_USUAL = RequestForm()


@cache
def _adapter() -> TypeAdapter[RequestForm]:
    return TypeAdapter(RequestForm)


@lru_cache(maxsize=128)
def _small(image: Image) -> Image:
    return images.scaled(image, _SMALL_SIDE)


def _merged(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if merged and message.role == merged[-1].role != "tool":
            message = replace(message, parts=merged.pop().parts + message.parts)
        merged.append(message)
    return merged


def _with_whole_schema(tool: ToolSpec) -> ToolSpec:
    """Some servers want the `items` of every array and the `properties` of the arguments."""
    if tool.effect != "unknown":  # Veil's own
        return tool
    schema = copy.deepcopy(tool.parameters)
    with suppress(StrictSchemaError):
        for path, node in list(subschemas(schema)):
            types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
            if "array" in types:
                node.setdefault("items", {})
            if "object" in types and not path:
                node.setdefault("properties", {})
    return replace(tool, parameters=schema)


class SentRequest(Protocol):
    """What the trials must know of a request."""

    @property
    def route(self) -> str: ...
    @property
    def brief(self) -> Brief: ...
    @property
    def history(self) -> Sequence[Message]: ...


class RepairTrials:
    """Chooses the forms to try after a refusal, one repair at a time and at last all together.

    A repair stays for the next trials if the complaint changes, as a request may have two faults.
    """

    def __init__(self, form: RequestForm, refusal: RequestRefused, request: SentRequest, body: bytes) -> None:
        self._start, self._first = form, refusal
        self._sent = {hash(body)}
        self._request = request
        self._trial = _USUAL
        self._untried: Iterator[RequestForm] = iter(())
        self._in_vain: list[RequestForm] = []
        self._go_on_from(_USUAL, refusal, request)

    @property
    def kept(self) -> RequestForm:
        return self._start | self._repairs

    @property
    def may_be_size(self) -> bool:
        return self._latest.kind == "rejected"

    def next_form(self) -> RequestForm | None:
        if len(self._sent) > MAX_TRIALS:
            return None
        if repair := next(self._untried, None):
            self._trial = repair
        elif len(self._in_vain) > 1:
            self._trial, self._in_vain = reduce(or_, self._in_vain), []
        else:
            return None
        return self.kept | self._trial

    def is_new(self, request: SentRequest, body: bytes) -> bool:
        """False if the repair has changed nothing, or has led back to a request that was refused."""
        self._request, count = request, len(self._sent)
        self._sent.add(hash(body))
        return len(self._sent) > count

    def refused(self, refusal: RequestRefused) -> None:
        if refusal.kind != "unavailable" and _gist(refusal) != _gist(self._latest):
            self._go_on_from(self._repairs | self._trial, refusal, self._request)
        elif not self._trial.api:
            self._in_vain.append(self._trial)

    def report(self) -> str:
        """Of the trial that was accepted, in words that follow the provider's name."""
        changes = " and ".join((self._repairs | self._trial).changes())
        return f"refused a request, so Veil now {changes}. It said: {self._first}"

    def failure(self) -> EngineError:
        if self._latest is self._first:
            return self._first
        changes = " and ".join(self._repairs.changes())
        return EngineError(
            self._latest.kind, f"{self._latest} That is after Veil {changes}, for: {self._first}"
        )

    def _go_on_from(self, repairs: RequestForm, refusal: RequestRefused, request: SentRequest) -> None:
        self._repairs, self._latest = repairs, refusal
        self._untried, self._in_vain = iter(_repairs_for(refusal, request, self.kept)), []


def _gist(refusal: RequestRefused) -> str:
    """Without the positions and request ids that differ each time."""
    return re.sub(r"\b(req|chatcmpl)[\w-]*|\b[\da-f-]{8,}\b|\d+", "", str(refusal))


def _repairs_for(refusal: RequestRefused, request: SentRequest, form: RequestForm) -> list[RequestForm]:
    """Those that the wording points to, and then the others that are worth a try."""
    candidates = list(_candidates(refusal, request, form))
    named = [repair for repair, words, _ in candidates if re.search(words, refusal.complaint, re.IGNORECASE)]
    blind = [repair for repair, _, unnamed in candidates if unnamed and refusal.kind == "rejected"]
    return list(dict.fromkeys([*named, *blind]))


def _candidates(
    refusal: RequestRefused, request: SentRequest, form: RequestForm
) -> Iterator[tuple[RequestForm, str, bool]]:
    """Each repair, the words that point to it, and whether to try it without them. The gentler come first.

    One that would change every request, such as leaving an option out, is tried only when it is named.
    """

    def quirk(name: Quirk) -> RequestForm:
        return RequestForm(quirks=frozenset([name]))

    if request.route == "responses":
        yield RequestForm(api="chat"), "" if refusal.no_route else r"responses", False
    else:
        yield RequestForm(api="responses"), r"/responses|responses\W+(api|endpoint)", False
    for option in _OPTIONS:
        words = r"stream_options|include_usage" if option == "stream_options" else rf"\b{option}\b"
        yield RequestForm(omitted=frozenset([option])), words, False
    end = max((message.seq for message in request.history), default=0) + 1
    yield quirk("pad_reasoning"), r"reasoning_content", False
    yield quirk("pad_signatures"), r"thought_signature", False
    yield quirk("plain_ids"), r"(call|tool_use|tool_calls\W\d+)\W{0,2}_?ids?\b", False
    yield quirk("alternate_roles"), r"alternat|after role|successive|consecutive", True
    yield quirk("whole_schemas"), _SCHEMA_WORDS, True
    yield quirk("small_images"), _IMAGE_WORDS, True
    # Dropping old reasoning mends a signature. A server that takes none would need it at every step.
    yield (
        RequestForm(reasoning_from=end),
        r"signature|encrypted|\brs_|thinking\W+block",
        not form.reasoning_from,
    )
    yield quirk("no_reasoning"), _REASONING_WORDS, True
    yield RequestForm(images_from=end), _IMAGE_WORDS, True
    yield quirk("no_output_schema"), r"response_format|json_schema|text\.format|grammar", True
    offered = form.tools(request.brief.tools)
    added = {index: tool for index, tool in enumerate(offered) if tool.effect == "unknown"}
    if re.search(_SCHEMA_WORDS, refusal.complaint, re.IGNORECASE):
        for index, tool in added.items():
            by_name = rf"(?<![\w-]){re.escape(tool.name)}(?![\w-])"
            by_place = rf"(tools|declarations)\W{index}\b(?!\]\.function_d)"
            yield RequestForm(refused_tools=frozenset([tool.name])), f"{by_name}|{by_place}", False
    odd = (tool.name for tool in added.values() if _RARE_KEYWORDS.search(json.dumps(tool.parameters)))
    yield RequestForm(refused_tools=frozenset(odd)), _SCHEMA_WORDS, False
