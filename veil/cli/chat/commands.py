"""The slash commands."""

import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import get_args

from veil.cli import describe
from veil.cli.chat import changes, reports
from veil.cli.chat.chat import Chat
from veil.core.errors import UsageError, VeilError, sole
from veil.core.history import turn_start
from veil.core.sessions import SessionInfo
from veil.core.tasks import PermissionMode
from veil.core.wording import MODES, count, one_line
from veil.runtime import asides
from veil.settings import templates
from veil.settings.loading import routes
from veil.settings.mistakes import nearest, suggest
from veil.tools import todos

_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)
_AUTO = {"auto": "As the settings say"}
_KEYS = (
    ("Enter", "Send. While the agent works, this steers it"),
    ("Tab", "While the agent works, queue the message for after the turn"),
    ("Shift-Enter", "A new line. So are Ctrl-J, Alt-Enter, and Enter after a backslash"),
    ("Shift-Tab", "The next permission mode"),
    ("Ctrl-O", "Show a call's whole output"),
    ("Ctrl-G", "Write the message in $EDITOR"),
    ("Ctrl-C, Esc", "Stop the turn, and keep the session"),
    ("Ctrl-D", "Leave"),
    ("Up, Ctrl-R", "Earlier messages"),
    ("@path", "Name a file for the agent to read. An image is attached"),
    ("!command", "Run it yourself. The agent sees its output"),
)

Action = Callable[[Chat, str], Awaitable[None]]
Completer = Callable[[Chat, list[str]], Mapping[str, str]]


@dataclass(frozen=True)
class ChatCommand:
    action: Action
    summary: str
    argument: str = ""
    choices: Completer | None = None
    """The words that can follow those given."""
    anytime: bool = False
    """It need not wait for a running turn."""


def parse(line: str) -> tuple[str, str] | None:
    """A command's name and argument. None for a message, which may well start with a path."""
    found = _COMMAND.fullmatch(line.rstrip())
    if found is None:
        return None
    name = found[1].lower()
    return _ALIASES.get(name, name), found[2] or ""


def is_users(chat: Chat, line: str) -> bool:
    """Whether the line starts one of the user's commands or skills. Those of the chat come first."""
    name, parsed = templates.split(line)[0], parse(line)
    built_in = parsed is not None and parsed[0] in COMMANDS
    if parsed and parsed[0] == "/review":  # many have their own, which only a provider's name passes by
        built_in = parsed[1].partition("/")[0] in chat.session.config.settings.providers
    return not built_in and any(name in (c.name, c.alias) for c in chat.commands)


async def perform(chat: Chat, line: str) -> Exception | None:
    """Run a command, or a turn. Whatever goes wrong is told and returned, so the chat goes on."""
    try:
        if (parsed := parse(line)) and parsed[0] not in COMMANDS:  # it may be new
            if parsed[0].startswith("/mcp__"):
                await chat.session.toolbox()
            chat.commands = await chat.session.commands()
        if parsed is None or is_users(chat, line):
            await chat.send(line)
        else:
            await _command(chat, *parsed).action(chat, parsed[1])
    except Exception as raised:
        error = sole(raised)
        logging.getLogger("veil").debug("A line of the chat failed.", exc_info=error)
        expected = isinstance(error, VeilError)
        chat.view.remark(str(error) if expected else f"That failed unexpectedly: {error!r}", "red")
        return error if isinstance(error, Exception) else raised
    return None


def following(chat: Chat, words: list[str]) -> Mapping[str, str]:
    """For completion."""
    if not words:
        own = {name: command.summary for name, command in COMMANDS.items()}
        return own | {f"/{c.name}": c.description for c in chat.commands if f"/{c.name}" not in own}
    command = COMMANDS.get(words[0])
    return command.choices(chat, words[1:]) if command and command.choices else {}


def _command(chat: Chat, name: str, argument: str) -> ChatCommand:
    if name not in COMMANDS:
        names = following(chat, [])
        near = next((known for known in names if known.startswith(name)), None) or nearest(name, names)
        hint = f"Did you mean {near}?" if near else "/help lists them."
        raise UsageError(
            f"There is no command {one_line(name, 40)}. {hint} A leading space makes it a message."
        )
    if argument and not COMMANDS[name].argument:
        raise UsageError(f"{name} takes no argument.")
    return COMMANDS[name]


async def _help(chat: Chat, _: str) -> None:
    rows = [(f"{name} {command.argument}".strip(), command.summary) for name, command in COMMANDS.items()]
    rows += (
        (one_line(f"/{command.name} {command.argument_hint}", 40), one_line(command.description, 70))
        for command in await chat.session.commands()
        if f"/{command.name}" not in COMMANDS
    )
    chat.view.table([*rows, ("", ""), *_KEYS])


async def _provider(chat: Chat, argument: str) -> None:
    if not argument:
        chain = [route.provider for route in chat.session.chain(chat.options)]
        rows = []
        for entry in await chat.runtime.providers():
            place = f"number {chain.index(entry.name) + 1} in the chain" if entry.name in chain else None
            rest = f"in cooldown until {describe.moment(entry.cooldown.until)}" if entry.cooldown else None
            rows.append((entry.name, ", ".join(filter(None, (entry.type, entry.model, place, rest)))))
        return chat.view.table(rows)
    name, *more = argument.split()
    if more not in ([], ["only"]):
        raise UsageError("Give /provider NAME to put it first, or /provider NAME only to use no other.")
    route = None if name == "auto" and name not in chat.session.config.settings.providers else name
    alone, first = (route, None) if more else (None, route)
    await chat.choose(provider=alone, prefer=first, model=None)
    _say_chain(chat)
    for entry in await chat.runtime.providers():
        if entry.name == chat.status.provider and entry.cooldown and not more:
            until = describe.moment(entry.cooldown.until)
            chat.view.remark(
                f"It is in cooldown until {until}. To try it now: /provider {name} only", "yellow"
            )
    return None


async def _model(chat: Chat, argument: str) -> None:
    if argument:
        await chat.choose(model=_word(argument))
    elif chat.pick is not None:
        known = _routes(chat)
        if (picked := await chat.pick("Which model?", known, open_ended=True)) is None:
            return
        name, _, model = picked.partition("/")
        if picked not in known or picked == "auto":
            await chat.choose(model=_word(picked))
        elif name == chat.session.chain(chat.options)[0].provider:
            await chat.choose(model=model or None)
        else:
            await chat.choose(provider=None, prefer=name, model=model or None)
    _say_chain(chat)


async def _effort(chat: Chat, argument: str) -> None:
    if argument:
        await chat.choose(effort=_word(argument))
    chat.view.say(f"Effort: {chat.status.effort or 'as the model sees fit'}.")


async def _mode(chat: Chat, argument: str) -> None:
    if argument:
        modes: dict[str, PermissionMode] = {mode.lower(): mode for mode in get_args(PermissionMode)}
        if argument.lower() not in (*modes, "auto"):
            raise UsageError(f"There is no mode {one_line(argument, 40)}. {suggest(argument, MODES)}")
        await chat.choose(permission_mode=modes.get(argument.lower()))
    chat.view.say(f"Mode: {chat.status.mode}. {MODES[chat.status.mode]}.")


async def _btw(chat: Chat, question: str) -> None:
    if not question:
        raise UsageError("Give a question, as in /btw which files have changed?")
    chat.view.aside(await asides.ask(chat.session, question, chat.options))
    await chat.tally()


async def _retry(chat: Chat, _: str) -> None:
    await chat.carry_on()


async def _wait(chat: Chat, _: str) -> None:
    await chat.carry_on(wait=True)


async def _compact(chat: Chat, _: str) -> None:
    if not await asides.compact(chat.session, chat.options):
        return chat.view.say("There is nothing to compact.")
    chat.status.estimate(chat.session.messages)
    await chat.tally()
    return chat.view.say("Compacted. The stored messages are all kept.")


async def _fork(chat: Chat, argument: str) -> None:
    origin = chat.session.id
    if not chat.session.messages:
        raise UsageError("There is nothing to fork yet.")
    prompt = await chat.prompt_back(argument) if argument else None
    at = turn_start(chat.session.messages, prompt) - 1 if prompt else None
    fork = await chat.runtime.sessions.fork(origin, at)
    await chat.enter(fork.session_id, chat.session.info.agent, recap=False)
    chat.view.say(f"This is now the fork {fork.session_id}. /resume {origin} goes back.")


async def _new(chat: Chat, agent: str) -> None:
    last = chat.session.info
    await chat.enter(None, agent or last.agent)
    chat.view.say("A new session." + (f" /resume {last.session_id} goes back." if last.created_at else ""))


async def _resume(chat: Chat, argument: str) -> None:
    if not argument:
        await chat.list_recent(clis=True)
        if not chat.recent:
            return chat.view.say("This folder has no other session. `veil sessions list` shows them all.")
        rows = [(f"{n:>2} {s.session_id[:8]}", _about(s)) for n, s in enumerate(chat.recent, 1)]
        if chat.pick is None:
            chat.view.table(rows)
            return chat.view.remark("/resume NUMBER or /resume ID opens one.")
        labels = {str(number): " ".join(row) for number, row in enumerate(rows, 1)}
        if not (argument := await chat.pick("Which session?", labels) or ""):
            return None
    numbered = {str(number): info.session_id for number, info in enumerate(chat.recent, 1)}
    await chat.enter(await chat.stored(numbered.get(argument, argument)))
    return None if chat.session.messages else chat.view.say(f"Session {chat.session.id} is empty.")


async def _rename(chat: Chat, title: str) -> None:
    await chat.session.save()
    chat.view.say(f"Renamed to “{(await chat.runtime.sessions.rename(chat.session.id, title)).title}”.")


async def _usage(chat: Chat, _: str) -> None:
    await chat.tally()
    status, today = chat.status, await chat.runtime.usage(days=1)
    window = f" of {status.window:,} tokens" if status.window else ""
    rows = [("Context", status.context_used().removeprefix("context ") + window)]
    rows.append(("Session", describe.spent(status.usage)))
    for spend in today:
        covered = "" if spend.metered else " (covered by a subscription)"
        rows.append(("Today", f"{spend.agent} on {spend.provider}: {describe.spent(spend.usage)}{covered}"))
    for provider in await chat.runtime.providers():
        rows += [("Plan", f"{provider.name}, {describe.plan(window)}") for window in provider.quota]
    chat.view.table(rows)


async def _todos(chat: Chat, _: str) -> None:
    if current := todos.current(chat.session.messages):
        return chat.view.todos(current)
    return chat.view.say("The todo list is empty.")


async def _mcp(chat: Chat, argument: str) -> None:
    box = await chat.session.toolbox()
    match argument.split(maxsplit=1):
        case ["on" | "off" as switch, name]:
            await box.switch(name, switch == "on")
        case ["reconnect", name]:
            await box.reconnect(name)
        case [] | ["list"]:
            pass
        case _:
            raise UsageError("Give /mcp, or /mcp with on, off or reconnect and a server's name.")
    if not box.servers():
        return chat.view.say("This agent has no MCP servers. They go under `mcp_servers` in the settings.")
    details = {s.name: s.error or count(len(s.tools), "tool") for s in box.servers()}
    return chat.view.table(
        [(s.name, "off" if s.state == "off" else f"{s.state}: {details[s.name]}") for s in box.servers()]
    )


async def _exit(chat: Chat, _: str) -> None:
    chat.leaving = True


def _say_chain(chat: Chat) -> None:
    chain = [describe.route(route.provider, route.model) for route in chat.session.chain(chat.options)]
    chat.view.say(f"Next: {', then '.join(chain)}.")


def _word(argument: str) -> str | None:
    if len(argument.split()) > 1 or not argument.isprintable() or len(argument) > 200:
        raise UsageError("Give one name, or auto for what the settings say.")
    return None if argument == "auto" else argument


def _first(choices: Callable[[Chat], Mapping[str, str]]) -> Completer:
    return lambda chat, words: {} if words else choices(chat)


def _ways(chat: Chat, words: list[str]) -> Mapping[str, str]:
    return (
        {str(way): about for way, about in changes.WAYS.items()} if len(words) == 1 else _turns(chat, words)
    )


def _providers(chat: Chat, words: list[str]) -> Mapping[str, str]:
    if words:
        return {"only": "With no fallback"} if len(words) == 1 else {}
    return {name: entry.type for name, entry in chat.session.config.settings.providers.items()} | _AUTO


def _models(chat: Chat) -> Mapping[str, str]:
    entries = chat.session.config.settings.providers.items()
    return {entry.model: name for name, entry in entries if entry.model} | _AUTO


def _routes(chat: Chat) -> dict[str, str]:
    """Each provider with each model that the settings or the agent name for it. The next turn's is first."""
    config, chain = chat.session.config, chat.session.chain(chat.options)
    pairs = [(route.provider, route.model) for route in chain]
    pairs += [(name, entry.model) for name, entry in config.settings.providers.items()]
    pairs += chat.session.agent().models.items()
    pairs += [
        (name, model)
        for _, route in routes(config.settings)
        for name, _, model in [route.partition("/")]
        if model
    ]
    labels = {f"{name}/{model or ''}": f"{model or 'the default'} on {name}" for name, model in pairs}
    return labels | {"auto": "auto: as the settings say"}


def _sessions(chat: Chat, words: list[str]) -> Mapping[str, str]:
    recent = () if words else chat.recent
    return {session.session_id[:8]: _about(session) for session in recent}


def _about(session: SessionInfo) -> str:
    return f"{describe.moment(session.updated_at)}  {one_line(session.title, 60)}"


def _servers(chat: Chat, words: list[str]) -> Mapping[str, str]:
    options = [("list", "on", "off", "reconnect"), chat.servers, ()][min(len(words), 2)]
    return dict.fromkeys(options, "")


def _running(chat: Chat, words: list[str]) -> Mapping[str, str]:
    found = {str(each.id): each.command for each in chat.session.tools.processes() if each.running}
    return found if words == ["stop"] else {} if words else found | {"stop": "End one"}


_switch = _first(lambda _: {"on": "", "off": ""})
_turns = _first(lambda chat: {n: message.text for n, message in list(chat.prompts().items())[:20]})
_all = _first(lambda _: {"all": "Of the whole session"})
_reviewers = _first(lambda chat: {n: p.type for n, p in chat.session.config.settings.providers.items()})
_efforts = _first(lambda _: dict.fromkeys(("low", "medium", "high"), "") | _AUTO)
_agents = _first(lambda chat: dict.fromkeys(chat.session.config.agent_names(), ""))

COMMANDS = {
    "/help": ChatCommand(_help, "List the commands and keys", anytime=True),
    "/provider": ChatCommand(_provider, "List the providers, or put one first", "[NAME [only]]", _providers),
    "/model": ChatCommand(_model, "Choose the first provider's model", "[NAME]", _first(_models)),
    "/effort": ChatCommand(_effort, "Choose how hard the model thinks", "[LEVEL]", _efforts),
    "/mode": ChatCommand(
        _mode, "Choose what needs approval", "[MODE]", _first(lambda _: MODES | _AUTO), anytime=True
    ),
    "/btw": ChatCommand(_btw, "Ask a side question that leaves no trace", "QUESTION", anytime=True),
    "/retry": ChatCommand(_retry, "Carry on a turn that failed or was stopped"),
    "/wait": ChatCommand(_wait, "Carry it on once a spent provider has reset"),
    "/diff": ChatCommand(changes.diff, "Show the last changes to files, or all", "[all]", _all, anytime=True),
    "/undo": ChatCommand(changes.undo, "Take back the last changes to files", "[--force]"),
    "/redo": ChatCommand(changes.redo, "Take back the last undo", "[--force]"),
    "/rewind": ChatCommand(
        changes.rewind, "Take back N turns' conversation, files or both", "[N] [WHAT]", _ways
    ),
    "/review": ChatCommand(
        changes.review, "Have another provider review the changes", "[PROVIDER]", _reviewers
    ),
    "/fork": ChatCommand(_fork, "Go on in a copy, less your last N turns", "[N]", _turns),
    "/new": ChatCommand(_new, "Start a new session", "[AGENT]", _agents),
    "/resume": ChatCommand(_resume, "Choose one of this folder's sessions", "[ID]", _sessions),
    "/rename": ChatCommand(_rename, "Give the session a title", "TITLE"),
    "/compact": ChatCommand(_compact, "Summarise the conversation to free context"),
    "/usage": ChatCommand(_usage, "Show context, tokens and cost", anytime=True),
    "/context": ChatCommand(reports.context, "Show what fills the context", anytime=True),
    "/status": ChatCommand(reports.status, "Show the session's set-up", anytime=True),
    "/ps": ChatCommand(
        reports.processes, "List, read or stop background processes", "[[stop] N]", _running, anytime=True
    ),
    "/sandbox": ChatCommand(reports.sandbox, "Run commands unasked, in a sandbox", "[on|off]", _switch),
    "/todos": ChatCommand(_todos, "Show the agent's todo list", anytime=True),
    "/mcp": ChatCommand(_mcp, "List or switch the MCP servers", "[on|off|reconnect NAME]", _servers),
    "/exit": ChatCommand(_exit, "Leave", anytime=True),
}
_ALIASES = {
    "/": "/help",
    "/?": "/help",
    "/quit": "/exit",
    "/clear": "/new",
    "/cost": "/usage",
    "/continue": "/retry",
}
