"""The slash commands about the session's surroundings: /status, /context, /ps and /sandbox."""

import json
import time
from collections import Counter
from importlib import metadata

from anyio.to_thread import run_sync

from veil.cli import describe
from veil.cli.chat.chat import Chat
from veil.core.errors import UsageError
from veil.core.messages import user_message
from veil.core.tokens import tokens
from veil.core.wording import MODES, call_line, count, one_line
from veil.runtime import asides
from veil.settings import saving
from veil.settings.sections import Sandbox
from veil.tools import sandbox as sandboxing

_LARGEST, _LARGE = 3, 500
"""How many results /context names, from how many tokens."""


async def status(chat: Chat, _: str) -> None:
    session, now = chat.session, chat.status
    if session.turn is None:
        await session.refresh()
    config, agent = session.config, session.agent()
    rules = agent.permissions
    chain = [describe.route(route.provider, route.model) for route in session.chain(chat.options)]
    counts = (
        f"{len(rules.allow) + len(chat.options.allow)} allow, {len(rules.ask)} ask, "
        f"{len(rules.deny) + len(chat.options.deny)} deny, {len(agent.inherited_rules)} inherited"
    )
    trust = " (trusted)" if config.trusted else " (not trusted: see `veil trust`)" * bool(config.withheld)
    rows = [
        ("Veil", await run_sync(metadata.version, "veil")),
        ("Session", f"{session.id} {session.info.title}".strip()),
        ("Folder", f"{config.cwd}{trust}"),
        ("Agent", agent.name),
        ("Providers", ", then ".join(chain)),
        ("Effort", now.effort or ""),
        ("Mode", f"{now.mode}. {MODES[now.mode]}"),
        ("Sandbox", _confinement(agent.sandbox)),
        ("Rules", counts),
        ("Allowed for now", ", ".join(sorted(session.tools.grants))),
        ("Settings", ", ".join(map(str, config.files))),
        ("MCP servers", ", ".join(agent.mcp_servers)),
        ("Processes", "; ".join(one_line(p.command, 60) for p in session.tools.processes() if p.running)),
    ]
    chat.view.table([row for row in rows if row[1]])


async def context(chat: Chat, _: str) -> None:
    harness, view = await chat.session.harness(chat.options), await asides.view(chat.session, chat.options)
    if chat.session.turn is None:
        await harness.fit_to(chat.status.window)
    specs = harness.tools()
    offered = json.dumps([(spec.name, spec.description, spec.parameters) for spec in specs])
    sizes = Counter({"System prompt": tokens([user_message(harness.system_prompt)])})
    sizes[count(len(specs), "tool")] = tokens([user_message(offered)])
    made, results = {call.id: call for message in view for call in message.calls}, []
    for message in view:
        kind = {"assistant": "Replies and calls", "tool": "Results"}.get(message.role, "Messages, summaries")
        sizes[kind] += (size := tokens([message]))
        results += [
            (size, call_line(made[r.call_id], chat.session.place.cwd, 50))
            for r in message.results
            if size >= _LARGE
        ]
    window = chat.status.window
    used = chat.status.context if chat.status.counted else sizes.total()

    if used > sizes.total():  # a CLI's own prompt, and what the estimates miss
        sizes["Other"] = used - sizes.total()

    def share(size: int, about: str = "~") -> str:
        return f"{about}{size:,} tokens" + (f" ({size / window:.0%})" if window else "")

    rows = [(name, share(size)) for name, size in sizes.items()]
    counted = f", as {chat.status.provider} counted at its last step"
    rows.append(("In all", share(used, "") + counted if chat.status.counted else share(used)))
    rows.append(("Window", f"{window:,} tokens" if window else "not known yet"))
    rows += [("Large result", f"{share(size)}: {what}") for size, what in sorted(results)[::-1][:_LARGEST]]
    chat.view.table(rows)


async def processes(chat: Chat, argument: str) -> None:
    found = {str(process.id): process for process in chat.session.tools.processes()}
    match argument.split():
        case [] if found:
            rows = []
            for id, process in found.items():
                age = describe.duration(time.time() - process.started_at)
                state = f"running for {age}" if process.running else process.state
                rows.append((id, f"{one_line(process.command, 200)} [{state}]"))
            chat.view.table(rows)
            chat.view.remark("/ps NUMBER shows its last output, and /ps stop NUMBER ends it.")
        case []:
            chat.view.say("There is no background process.")
        case [id] if id in found:
            chat.view.say(found[id].recent_output.rstrip() or "It has printed nothing.")
        case ["stop", id] if id in found:
            if not found[id].running:
                raise UsageError(f"Process {id} {found[id].state} already.")
            await chat.session.tools.stop_process(found[id].id)
        case _:
            raise UsageError("Give /ps, /ps NUMBER or /ps stop NUMBER, with a number that /ps lists.")


async def sandbox(chat: Chat, argument: str) -> None:
    session = chat.session
    if argument not in ("", "on", "off"):
        raise UsageError("Give /sandbox, /sandbox on or /sandbox off.")
    if argument == "on":
        await run_sync(sandboxing.require)
    if argument:
        path = await run_sync(saving.set_sandbox, session.config, argument == "on")
        session.config = await chat.runtime.configuration(session.place, fresh=True)
        chat.view.remark(f"Saved in .veil/{path.name}.")
    now = session.agent().sandbox
    chat.view.say(f"Sandbox: {_confinement(now)}.")
    if argument and (now.mode == "off") != (argument == "off"):
        raise UsageError("Another setting comes first: the agent's own, --settings, or a VEIL_ variable.")
    if argument and any(process.running for process in session.tools.processes()):
        chat.view.remark("The running processes stay as they were started. /ps lists them.", "yellow")
    elif not argument and now.mode == "off":
        chat.view.remark(f"{sandboxing.OFFER} /sandbox on turns it on for this project.")


def _confinement(box: Sandbox) -> str:
    return box.mode if box.mode == "off" else f"{box.mode}, with{'' if box.network else 'out'} network"
