"""The questions put to the user: approvals, the agent's own, and whether to trust a project."""

import json
from collections.abc import Sequence

import anyio
from rich.text import Text

from veil.cli.chat.ansi import ansi, styled, verbatim, wrap
from veil.cli.chat.markdown import render
from veil.cli.chat.screen import Screen
from veil.cli.chat.transcript import Transcript
from veil.core.asking import Approval, Decision, Question
from veil.core.wording import count, one_line
from veil.runtime.askers import decision
from veil.settings import trust
from veil.settings.loading import Configuration

DIFF_LINES = 400
"""Shown at once. The user can ask for the rest."""

_SCREENFUL = 15
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


class Dialogs:
    """Implements `Asker`. What is to be judged goes to the scrollback, where it can be of any length."""

    def __init__(self, screen: Screen, transcript: Transcript) -> None:
        self._screen, self._transcript = screen, transcript
        self._turns = anyio.Lock()
        """Agents may ask side by side, and the last panel must be the one that the question is about."""

    @property
    def open(self) -> bool:
        return self._turns.locked()

    async def approve(self, approval: Approval) -> Decision:
        async with self._turns:
            chosen = await self._decide(approval)
        if chosen.answer == "session":
            self._transcript.remark(f"Allowed for this session: {one_line(approval.grant or '', 200)}")
        return chosen

    async def ask(self, question: Question) -> str:
        options = {str(number): option for number, option in enumerate(question.options, 1)}
        rows = render(question.text, self._transcript.width - 2)
        rows += [Text.assemble((f"{number}. ", "cyan"), styled(option)) for number, option in options.items()]
        async with self._turns:
            self._panel("The agent asks", rows)
            answer = await self._choose("A number, or your own answer?" if options else "Your answer?", [])
        answer = options.get(answer.strip(), answer)
        self._transcript.echo(answer)
        return answer

    async def trust(self, config: Configuration) -> bool:
        """Whether the project is to be trusted for this run alone. A lasting trust is recorded."""
        why = "These settings can start programs, widen permissions or send your keys elsewhere:"
        rows = [styled(why), *(styled(f"  {item}", "yellow") for item in config.withheld)]
        self._panel(f"{config.root} is not trusted", rows)
        choices = [("y", "yes, from now on"), ("o", "only this time"), ("n", "no, go on without them")]
        answer = ""
        while answer not in ("y", "yes", "o", "once", "n", "no"):
            answer = (await self._choose("Trust this project?", choices)).strip().lower()
        if answer[0] == "y":
            trust.grant(config.home, config.root)
        return answer[0] == "o"

    async def _decide(self, approval: Approval) -> Decision:
        name, details = one_line(approval.call.name, 200), _details(approval, self._transcript.cwd)
        hidden = details[DIFF_LINES:] if approval.diff else []
        notes = [styled(one_line(approval.reason, 300), "dim")]
        choices = [("y", "yes, once"), ("n", "no, or type what to do instead")]
        if approval.grant:
            notes.append(verbatim(f"For the session, this would allow {approval.grant}", "dim"))
            choices.insert(1, ("s", "yes, for the session"))
        rows = self._panel(name, [*details[: len(details) - len(hidden)], *notes])
        # Blank lines can push the part that matters off the screen.
        question = f"Allow {name}?" + (f" It is {rows:,} rows long." if rows > _SCREENFUL else "")
        while True:
            more = [("m", f"show {count(len(hidden), 'more line')}")] if hidden else []
            answer = (await self._choose(question, choices + more)).strip()
            chosen = decision("session" if answer.lower() == "s" else answer)
            if answer.lower() == "m" and hidden:
                self._panel(name, hidden)
                hidden = []
            elif chosen.answer != "session" or approval.grant:
                return chosen

    def _panel(self, title: str, lines: Sequence[Text]) -> int:
        """Returns its height."""
        bar, width = Text("┃ ", "yellow"), self._transcript.width
        rows = [row for line in (styled(title, "bold"), *lines) for row in wrap(line, width, bar, bar)]
        self._transcript.show(rows, "question", apart=True)
        return len(rows)

    async def _choose(self, question: str, choices: Sequence[tuple[str, str]]) -> str:
        width = self._transcript.width
        rows = wrap(Text.assemble(styled(question, "bold"), (" Type, then Enter.", "dim")), width)
        for key, meaning in choices:
            rows += wrap(Text(meaning), width, Text(f"  {key}  ", "bold cyan"))
        return await self._screen.ask([ansi(row) for row in rows])


def _details(approval: Approval, cwd: str) -> list[Text]:
    """The diff, or else the whole command, or else every argument."""
    arguments = dict(approval.call.arguments)
    if approval.diff:
        lines = approval.diff.replace("\r\n", "\n").rstrip("\n").split("\n")
        start = next((index for index, line in enumerate(lines) if line.startswith("@@")), 0)
        changes = [verbatim(line, _DIFF_STYLES.get(line[:1], "")) for line in lines[start:]]
        return [verbatim(str(arguments.get("path", "")).removeprefix(f"{cwd}/"), "bold"), *changes]
    if approval.call.name == "bash":
        return [verbatim(f"$ {arguments.get('command', '')}")]
    return [
        verbatim(f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
        for name, value in arguments.items()
    ]
