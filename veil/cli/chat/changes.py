"""The chat's commands about changes to files: /diff, /undo, /redo, /rewind and /review."""

from collections.abc import Mapping
from contextlib import suppress

from veil.cli.changes import NO_CHANGES, written
from veil.cli.chat.chat import Chat
from veil.core.changes import Changes, some
from veil.core.errors import UsageError, VeilError
from veil.core.events import AttemptStarted, Event, ToolFinished
from veil.core.history import turn_start
from veil.core.sessions import Rewind
from veil.core.wording import call_line, one_line

WAYS: Mapping[Rewind, str] = {
    "both": "The conversation and the files",
    "conversation": "Only the conversation",
    "files": "Only the files",
}


async def diff(chat: Chat, argument: str) -> None:
    if argument not in ("", "all"):
        raise UsageError("Give /diff for the last turn that changed files, or /diff all for the session.")
    changes = await chat.runtime.files.diff(chat.session.id, whole=bool(argument)) if _stored(chat) else None
    if changes and changes.files:
        chat.view.diff(changes.files)
    else:
        chat.view.say(NO_CHANGES)
    _warn(chat, changes or Changes())


async def undo(chat: Chat, argument: str) -> None:
    force = _forced(chat, "undo", argument)
    await _report(chat, "The undo changed", await chat.runtime.files.undo(chat.session.id, force=force))
    chat.view.remark("/redo takes that back.")


async def redo(chat: Chat, argument: str) -> None:
    force = _forced(chat, "redo", argument)
    await _report(chat, "The redo changed", await chat.runtime.files.redo(chat.session.id, force=force))


async def rewind(chat: Chat, argument: str) -> None:
    words = argument.split()
    what = next((way for way in WAYS if way in words), None)
    prompt = await chat.prompt_back(" ".join(word for word in words if word not in (what, "--force")) or "1")
    files, id, to = chat.runtime.files, chat.session.id, turn_start(chat.session.messages, prompt) - 1
    if what is None and (what := await _offer(chat, to)) is None:
        return
    changes = (await files.rewind(id, to, what, force="--force" in words)).changes
    if what != "conversation":
        await _report(chat, "The rewind changed", changes)
    if what != "files":
        await chat.session.refresh()
        chat.status.estimate(chat.session.messages)
        chat.view.opened(chat.session)
        kept = " Files stay as they are." * (what == "conversation")
        chat.view.say(f"Rewound to before “{one_line(prompt.text, 60)}”.{kept}")
        chat.view.offer(prompt.text)


async def review(chat: Chat, provider: str) -> None:
    def show(event: Event) -> None:
        if isinstance(event, AttemptStarted):
            chat.view.remark(f"{event.provider} reads the changes.")
        elif isinstance(event, ToolFinished):
            chat.view.remark(f"  {call_line(event.call, chat.session.place.cwd)}")

    try:
        task = await chat.runtime.review(chat.session, provider or None, chat.options, show)
    finally:
        await chat.tally()
    if task.status != "completed":
        raise VeilError(f"The review did not finish. {task.error.message if task.error else ''}".strip())
    chat.view.aside(str(task.output), f"review by {task.provider}")
    chat.view.remark("The agent gets these findings with your next message.")


async def _offer(chat: Chat, to: int) -> Rewind | None:
    """Only if those turns changed files, and a person is there. None if they leave the choice."""
    changed = Changes()
    with suppress(UsageError):  # the conversation can go back without the snapshots
        changed = await chat.runtime.files.since(chat.session.id, to)
    if not changed.files or chat.pick is None:
        return "conversation"
    names = one_line(some([file.path for file in changed.files], 3), 60)
    picked = await chat.pick(f"Changed: {names}. What goes back?", {str(way): WAYS[way] for way in WAYS})
    return next((way for way in WAYS if way == picked), None)


def _stored(chat: Chat) -> bool:
    return bool(chat.session.info.created_at)


def _forced(chat: Chat, verb: str, argument: str) -> bool:
    if argument not in ("", "--force"):
        raise UsageError(
            f"Give /{verb}, or /{verb} --force to overwrite later changes. /rewind takes a count."
        )
    if not _stored(chat):
        raise UsageError(f"This session has no changes to files to {verb}.")
    return bool(argument)


async def _report(chat: Chat, verb: str, changes: Changes) -> None:
    await chat.session.refresh()
    chat.view.say(written(verb, changes))
    _warn(chat, changes)


def _warn(chat: Chat, changes: Changes) -> None:
    for warning in changes.warnings:
        chat.view.remark(warning, "yellow")
