"""Views of the stored messages that a strict provider accepts. Nothing here changes what is stored."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from veil.core.messages import Image, Message, Part, Reasoning, Summary, Text, ToolCall, ToolResult
from veil.core.tokens import tokens
from veil.core.trimming import Trim, shortened, stand_in

UNKNOWN_OUTCOME = (
    "The outcome of this call is unknown: Veil stopped before its result was stored. "
    "It may have run, so check before repeating it."
)
_NO_IMAGE = "[An image is left out here, because this model reads only text.]"
_PLAIN_ID = re.compile(r"[!-~]{1,200}")

_Slot = tuple[int, int]
"""A call's place: the index of its message, and its index among that message's parts."""


@dataclass(frozen=True, slots=True)
class Audience:
    """The model that a view is for."""

    provider: str
    model: str | None = None
    images: bool = True
    summaries: bool = True
    """False if it must get the originals even where a summary stands in for them."""

    def wrote(self, message: Message) -> bool:
        return message.provider == self.provider and self.model in (None, message.model)


def _pair(messages: Sequence[Message]) -> dict[_Slot, Message | None]:
    """The result of each call. Ids may repeat, so a result belongs to the latest step that awaits it."""
    results: dict[_Slot, Message | None] = {}
    awaited: defaultdict[str, list[_Slot]] = defaultdict(list)
    for index, message in enumerate(messages):
        for position, part in reversed(list(enumerate(message.parts))):
            if isinstance(part, ToolCall):
                results[index, position] = None
                awaited[part.id].append((index, position))
            elif isinstance(part, ToolResult) and awaited[part.call_id]:
                results[awaited[part.call_id].pop()] = message
    return results


def unanswered(messages: Sequence[Message]) -> list[ToolCall]:
    slots = sorted(slot for slot, result in _pair(messages).items() if result is None)
    return [call for index, at in slots if isinstance(call := messages[index].parts[at], ToolCall)]


def with_results(messages: Sequence[Message], seq: int) -> int:
    """The first position from `seq` on at which a cut parts no call from its result."""
    for (index, _), result in sorted(_pair(messages).items()):
        if result is not None and messages[index].seq <= seq:
            seq = max(seq, result.seq)
    return seq


def prompts(messages: Sequence[Message]) -> list[Message]:
    """The message that began each turn. What the user wrote while a turn ran is part of that turn."""
    turns: dict[str | int, Message] = {}
    for message in messages:
        if message.role == "user" and not message.automatic:
            turns.setdefault(message.task_id or message.seq, message)
    return list(turns.values())


def turn_start(messages: Sequence[Message], prompt: Message) -> int:
    """The number from which a rewind takes a prompt's turn back: what hooks added to it goes too."""
    added = (m for m in messages if m.automatic and m.task_id and m.created_at == prompt.created_at)
    return min(
        (m.seq for m in added if m.task_id == prompt.task_id and m.seq < prompt.seq), default=prompt.seq
    )


def left_out(messages: Sequence[Message], audience: Audience) -> list[str]:
    """What of these messages the audience will not get, in words for the user."""
    parts = [(message, part) for message in messages for part in message.parts]
    images = sum(len(p.images) if isinstance(p, ToolResult) else isinstance(p, Image) for _, p in parts)
    last = next((message for message in reversed(messages) if message.role != "note"), None)
    losses = {
        "another model's reasoning": any(
            isinstance(p, Reasoning) and not audience.wrote(m) for m, p in parts
        ),
        f"{images} image{'s' * (images > 1)} (it reads only text)": images and not audience.images,
        "the reply that broke off": last is not None and last.partial,
    }
    return [words for words, lost in losses.items() if lost]


class History:
    """One audience's view of a session that only grows. Each call costs what was added since the last."""

    def __init__(self, audience: Audience) -> None:
        self._audience = audience
        self.trim = Trim()
        self.trimmed_at = 0
        """The position of the note that set `trim`. An engine's session from before it is out of date."""
        self.shared: Summary | None = None
        """The latest summary that was made for every model. None reads further back."""
        self.summaries: dict[int, Summary] = {}
        """That one and those since, by the position that each reaches."""
        self.surplus = 0
        """What the provider last counted beyond Veil's estimate. It is forgotten when the trim changes."""
        self._scanned = 0
        self._read = 0
        self._measured = 0, 0
        """How many of the settled messages have been estimated, and their tokens."""
        self._settled: list[Message] = []
        self._ids: set[str] = set()

    def view(self, stored: Sequence[Message]) -> list[Message]:
        """See `Turn.history` for what holds of it."""
        self.read_notes(stored)
        if self._read == len(stored):
            return list(self._settled)
        fresh = [message for message in stored[self._read :] if message.role != "note"]
        results = _pair(fresh)
        # Nothing that comes later can change how these read.
        spoken = next((message for message in reversed(fresh) if message.role != "tool"), None)
        in_progress = spoken is None or spoken.partial or fresh[-1].role == "assistant"
        final = not in_progress and None not in results.values()
        ids = self._ids if final else set(self._ids)
        added = list(self._arrange(fresh, results, ids))
        if added and not self._settled and added[0].role != "user":
            added.insert(0, Message("user", (Text("(The conversation starts here.)"),), automatic=True))
        if not final:
            return self._settled + added
        self._settled += added
        self._read = len(stored)
        return list(self._settled)

    def estimate(self, stored: Sequence[Message]) -> int:
        """The tokens of the view."""
        view, (count, size) = self.view(stored), self._measured
        self._measured = count, size = len(self._settled), size + tokens(self._settled[count:])
        return size + tokens(view[count:])

    def read_notes(self, stored: Sequence[Message]) -> None:
        """Bring `trim` and `summaries` up to date."""
        start, self._scanned, changed = self._scanned, len(stored), None
        for index in range(start, len(stored) if self._audience.summaries else 0):
            if stored[index].role == "note" and (trim := self._trim_in(stored[index])):
                self.trim, self.trimmed_at, changed = trim, stored[index].seq, index
        if changed is not None:
            self._read = sum(message.seq <= self.trim.through for message in stored)
            self._settled, self._ids, self._measured, self.surplus = [], set(), (0, 0), 0
            if self.trim.summary:
                self._settled.append(self._adapt(stand_in(self.trim, stored[:changed]), 0, {}, set())[0])

    def _trim_in(self, note: Message) -> Trim | None:
        """A summary that names no provider is for every model. Any other trim is for the one it names."""
        for summary in (part for part in note.parts if isinstance(part, Summary)):
            if note.provider is None:
                self.shared, self.summaries = summary, {summary.through: summary}
                return Trim(summary)
            self.summaries[summary.through] = summary
        if (note.provider, note.model) == (self._audience.provider, self._audience.model):
            match note.opaque:
                case {"trim": [int(through), int(cleared), int(window)]}:
                    return Trim(self.summaries.get(through, self.shared), cleared, window or None)
        return None

    def _arrange(
        self, messages: Sequence[Message], results: dict[_Slot, Message | None], ids: set[str]
    ) -> Iterator[Message]:
        step: Message | None = None
        answers: list[Message] = []
        for index, stored in enumerate(messages):
            superseded = stored.partial and _next_speaker(messages, index) != "user"
            message, own_answers = self._adapt(stored, index, results, ids)
            if stored.role != "tool" and (not message.parts or (superseded and not own_answers)):
                continue
            if step and message.role == "assistant" and _same_step(step, message):
                parts, opaque = step.parts + message.parts, step.opaque or message.opaque
                step = replace(step, parts=parts, opaque=opaque, seq=message.seq)
                answers += own_answers
                continue
            if step:
                yield from (step, *answers)
            step, answers = (message, own_answers) if message.role == "assistant" else (None, [])
            if message.role == "user":
                yield message
        if step:
            yield from (step, *answers)

    def _adapt(
        self, message: Message, index: int, results: dict[_Slot, Message | None], ids: set[str]
    ) -> tuple[Message, list[Message]]:
        """The message as the audience gets it, and the results of its calls."""
        own = self._audience.wrote(message)
        parts: list[Part] = []
        answers: list[Message] = []
        for position, part in enumerate(message.parts):
            match part:
                case ToolCall():
                    keep = own and part.id not in ids and _PLAIN_ID.fullmatch(part.id)
                    call = part if keep else replace(part, id=_fresh_id(message.seq, position, ids))
                    ids.add(call.id)
                    parts.append(call)
                    answers.append(self._answer(call, results[index, position], message.seq))
                case Image():
                    parts.append(part if self._audience.images else Text(_NO_IMAGE))
                case Text() if part.text.strip():
                    parts.append(part)
                case Reasoning() if own and not message.partial:
                    parts.append(part)
        if all(isinstance(part, Reasoning) for part in parts):
            parts = []
        opaque = message.opaque if own else None
        unchanged = tuple(parts) == message.parts and opaque is message.opaque
        return message if unchanged else replace(message, parts=tuple(parts), opaque=opaque), answers

    def _answer(self, call: ToolCall, stored: Message | None, seq: int) -> Message:
        if stored is None:
            return Message("tool", (ToolResult(call.id, UNKNOWN_OUTCOME, is_error=True),), seq=seq)
        result = stored.results[0]
        if result.images and not self._audience.images:
            result = replace(result, text=f"{result.text}\n{_NO_IMAGE}".strip(), images=())
        if result.call_id != call.id:
            result = replace(result, call_id=call.id)
        message = stored if result is stored.parts[0] else replace(stored, parts=(result,))
        return shortened(message) if 0 < message.seq <= self.trim.cleared else message


def _next_speaker(messages: Sequence[Message], index: int) -> str | None:
    roles = (messages[later].role for later in range(index + 1, len(messages)))
    return next((role for role in roles if role != "tool"), None)


def _same_step(step: Message, message: Message) -> bool:
    """CLIs report the calls of one step one by one."""
    same_model = (step.provider, step.model) == (message.provider, message.model)
    return same_model and not (step.opaque and message.opaque)


def _fresh_id(seq: int, position: int, taken: set[str]) -> str:
    """Nine letters and digits suit every provider. They are the same each time, so prompt caches hit."""
    candidate = f"{seq}.{position}"
    while True:
        candidate = "v" + hashlib.sha256(candidate.encode()).hexdigest()[:8]
        if candidate not in taken:
            return candidate
