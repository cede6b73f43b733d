"""What one model gets in place of the old part of a conversation, and how little of that will do."""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from veil.core.messages import Image, JsonObject, Message, Summary, Text, ToolCall, ToolResult
from veil.core.tokens import text_tokens, tokens

_CLEARED_KEEPS = 300
"""Characters of a cleared result, since its start and end often tell the outcome."""
_CALL_KEEPS = 160
_USUAL_WINDOW = 32_000
"""Sizes a summary and its list of calls where no window is known."""


@dataclass(frozen=True, slots=True)
class Trim:
    """How one model's view differs from the whole history. It lasts until a later note replaces it."""

    summary: Summary | None = None
    cleared: int = 0
    """Tool results up to this position are cut down to a stub."""
    window: int | None = None
    """The window that Veil made it for."""

    @property
    def through(self) -> int:
        return self.summary.through if self.summary else 0

    def stored(self) -> JsonObject:
        """The `opaque` of the note that puts it into effect."""
        return {"trim": [self.through, self.cleared, self.window or 0]}

    def describe(self) -> str:
        """For the user. Empty if nothing is left out."""
        words = [f"a summary in place of messages 1 to {self.through}"] if self.summary else []
        return " and ".join([*words, "old tool output cleared"] if self.cleared > self.through else words)


def hidden_through(message: Message) -> int:
    """The position up to which this note takes tool results out of some model's view, or 0."""
    match message.opaque if message.role == "note" else None:
        case {"trim": [int(through), int(cleared), _]}:
            return max(through, cleared)
    return max((part.through for part in message.parts if isinstance(part, Summary)), default=0)


def summary_tokens(window: int | None) -> int:
    """The room that a summary may take."""
    return min((window or _USUAL_WINDOW) // 10, 6000)


def shortened(message: Message, keep: int = _CLEARED_KEEPS) -> Message:
    """A tool result with only its start and end, and where the rest is. Any other message as it is."""
    if message.role != "tool":
        return message
    result = message.results[0]
    if len(result.text) < keep + 200 and not result.images:
        return message
    gap = f"\n[Cleared to save room. All of this result is stored as message {message.seq}.]\n"
    text = _ends(result.text, keep, gap) if len(result.text) > keep else result.text + gap
    return replace(message, parts=(replace(result, text=text, images=()),))


def _ends(text: str, keep: int, gap: str) -> str:
    return text if len(text) <= keep else text[: keep * 2 // 3] + gap + text[-(keep // 3) :]


def open_request(stored: Sequence[Message]) -> list[Message]:
    """What the user has written in the latest turn, unless the conversation ends with its answer."""
    last = next((message for message in reversed(stored) if message.role != "note"), None)
    written = [message for message in stored if message.role == "user" and not message.automatic]
    if not written or (last and last.role == "assistant" and not last.calls and not last.partial):
        return []
    turn = written[-1].task_id
    return [message for message in written if message.task_id == turn] if turn else written[-1:]


def stand_in(trim: Trim, stored: Sequence[Message]) -> Message:
    """The summary as a user message, after `stored`. No summary is trusted with the open request, or with
    which of its calls have been made: those follow it word for word.
    """
    text = f"The conversation so far was compacted into this summary:\n\n{trim.summary and trim.summary.text}"
    requests = [message for message in open_request(stored) if message.seq <= trim.through]
    if requests:
        calls = [m for m in stored if requests[0].seq < m.seq <= trim.through]
        text += _calls_made(calls, (trim.window or _USUAL_WINDOW) // 10)
        text += "\n\nThe user's request, word for word:\n\n"
        text += "\n\n".join(request.text for request in requests)
    images = [part for request in requests for part in request.parts if isinstance(part, Image)]
    return Message("user", (Text(text), *images), automatic=True, seq=trim.through)


def _calls_made(messages: Sequence[Message], room: int) -> str:
    """The latest one by one. Those that `room` tokens do not hold are counted."""
    lines: list[str] = []
    earlier, failed = Counter[str](), dict[str, bool]()
    for part in (part for message in reversed(messages) for part in reversed(message.parts)):
        if isinstance(part, ToolResult):
            failed[part.call_id] = part.is_error
        elif not isinstance(part, ToolCall):
            continue
        elif room <= 0:
            earlier[part.name] += 1
        else:
            arguments = _ends(json.dumps(part.arguments, ensure_ascii=False), _CALL_KEEPS, "…")
            lines.append(f"- {part.name} {arguments}" + " (gave an error)" * failed.pop(part.id, True))
            room -= text_tokens(lines[-1]) + 1
    if earlier:
        lines.append(f"- first {', '.join(f'{n} of {name}' for name, n in earlier.most_common())}, and then:")
    heading = "\n\nThese calls have been made for the request already. Do not repeat them:\n"
    return heading + "\n".join(reversed(lines)) if lines else ""


@dataclass(frozen=True, slots=True)
class Room:
    """For a history, in estimated tokens."""

    limit: float
    """Above this, it is trimmed."""
    most: float
    """Above this, the provider would refuse it."""
    keep: float
    """The share of the limit that a trim leaves filled. Each costs the provider's cache, so few are made."""
    window: int | None
    clears: bool
    """The model can read cleared results again. If not, they are cleared only where nothing else fits."""


@dataclass(frozen=True, slots=True)
class TrimPlan:
    trim: Trim
    summarise: int = 0
    """The position up to which a new summary is needed, to replace that of `trim`."""


class TrimPlanner:
    """Finds the most of a history that fits. Its time is linear in `view`.

    `view` is what follows `base`, with nothing cleared. `summaries` are the stored ones that reach further.
    """

    def __init__(
        self,
        stored: Sequence[Message],
        view: Sequence[Message],
        base: Summary | None,
        summaries: Sequence[Summary],
        room: Room,
    ) -> None:
        self._view, self._room = view, room
        self._summaries = [base, *sorted(summaries, key=lambda summary: summary.through)]
        self._reach = [0, *accumulate((message.seq for message in view), max)]
        self._whole = [0, *accumulate(tokens([message]) for message in view)]
        self._short = [0, *accumulate(tokens([shortened(message)]) for message in view)]
        requests = open_request(stored)
        self._asked_at = requests[0].seq if requests else self._reach[-1] + 1
        """A summary that reaches this far is followed by the request and its calls."""
        self._repeated = tokens([stand_in(Trim(Summary("", self._reach[-1]), 0, room.window), stored)])
        self._cleared = 0

    def plan(self) -> TrimPlan:
        room, end = self._room, len(self._view)
        base = self._summaries[0]
        if self._size(base, 0) <= room.limit:
            return TrimPlan(self._trim(base, 0))
        last = self._start_of_last_step()
        if self._after_new_summary(last) > room.most:
            self._cleared = end
            if self._size(base, end) > room.most and self._after_new_summary(last) > room.most:
                last = self._start_of_request()
        least = self._after_new_summary(last)
        goal = least + (room.limit - least) * room.keep if least < room.limit else room.limit
        if found := self._without_new_summary(last, goal):
            return TrimPlan(found)
        cuts = [index for index in range(1, last + 1) if self._is_cut(index)]
        cut = next((index for index in cuts if self._after_new_summary(index) <= goal), max(cuts, default=0))
        size = self._size(base, self._cleared)
        if not cut or (size <= room.most and size - self._after_new_summary(cut) < room.limit / 10):
            return TrimPlan(self._trim(base, max(self._cleared, last if room.clears else 0)))
        # One that reaches further, but is too long, is condensed. That is cheaper than starting anew.
        further = [s.through for s in self._summaries if s and s.through >= self._reach[cut]]
        return TrimPlan(self._trim(base, self._cleared), min(further, default=self._reach[cut]))

    def _without_new_summary(self, last: int, goal: float) -> Trim | None:
        """The fuller of two: the first summary that needs no clearing, and the first that clearing fits."""
        least, most = self._cleared, max(self._cleared, last if self._room.clears else 0)
        options: list[tuple[Summary | None, int]] = []
        if whole := [s for s in self._summaries if self._size(s, least) <= (goal + self._room.limit) / 2]:
            options.append((whole[0], least))
        if clearable := [s for s in self._summaries if self._size(s, most) <= goal]:
            enough = (end for end in range(least, most + 1) if self._size(clearable[0], end) <= goal)
            options.append((clearable[0], next(enough)))
        return self._trim(*max(options, key=lambda option: self._size(*option))) if options else None

    def _trim(self, summary: Summary | None, cleared: int) -> Trim:
        start = self._start(summary)
        saves = (
            cleared > start
            and self._whole[cleared] - self._whole[start] > self._short[cleared] - self._short[start]
        )
        return Trim(summary, self._reach[cleared] if saves else 0, self._room.window)

    def _start(self, summary: Summary | None) -> int:
        return bisect_right(self._reach, summary.through) - 1 if summary else 0

    def _size(self, summary: Summary | None, cleared: int) -> int:
        """With the results before the index `cleared` shortened."""
        head = text_tokens(summary.text) + self._overhead(summary.through) if summary else 0
        return head + self._rest(self._start(summary), cleared)

    def _after_new_summary(self, cut: int) -> int:
        head = summary_tokens(self._room.window) + self._overhead(self._reach[cut])
        return head + self._rest(cut, self._cleared)

    def _overhead(self, through: int) -> int:
        return self._repeated if through >= self._asked_at else 20

    def _rest(self, start: int, cleared: int) -> int:
        cleared = max(start, cleared)
        return self._short[cleared] - self._short[start] + self._whole[-1] - self._whole[cleared]

    def _is_cut(self, index: int) -> bool:
        return index == len(self._view) or can_start(self._view[index], self._reach[index])

    def _start_of_request(self) -> int:
        """Of the user's messages that end the view. One that an earlier turn left unanswered is not one."""
        index = len(self._view)
        while index and (message := self._view[index - 1]).role == "user" and message.seq >= self._asked_at:
            index -= 1
        return index

    def _start_of_last_step(self) -> int:
        """The model has yet to read its results."""
        index = end = self._start_of_request()
        while index and self._view[index - 1].role == "tool":
            index -= 1
        return index - 1 if index < end else end


def can_start(message: Message, reach: int) -> bool:
    """Whether a view can be cut before this message, where those before it reach up to that position."""
    return message.role != "tool" and message.seq > reach
