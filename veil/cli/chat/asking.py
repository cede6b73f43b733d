"""The questions put to the user: approvals, plans, the agent's own, pickers, and trust in a project."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import anyio
from rich.text import Text

from veil.cli.chat import visual
from veil.cli.chat.ansi import ansi, styled, verbatim, wrap
from veil.cli.chat.calls import argument_rows, diff_rows
from veil.cli.chat.markdown import render
from veil.cli.chat.picker import Picker
from veil.cli.chat.screen import Screen
from veil.cli.chat.transcript import Transcript
from veil.core.asking import Approval, Decision, Question
from veil.core.errors import UsageError
from veil.core.wording import count, one_line
from veil.runtime.askers import decision
from veil.settings import trust
from veil.settings.loading import Configuration

DIFF_LINES = 400
"""Shown at once. The user can ask for the rest."""

_SCREENFUL = 15
_SHORT = {"s": "session", "a": "save", "always": "save"}


class Dialogs:
    """Implements `Asker`. What is to be judged goes to the scrollback, where it can be of any length."""

    def __init__(self, screen: Screen, transcript: Transcript) -> None:
        self._screen, self._transcript = screen, transcript
        self.asked_about_commands = False
        """Whether a sandbox would have saved the user a question."""
        self._turns = anyio.Lock()
        """Agents may ask side by side, and the last panel must be the one that the question is about."""

    @property
    def open(self) -> bool:
        return self._turns.locked()

    async def approve(self, approval: Approval) -> Decision:
        async with self._turns:
            self._screen.ring()
            if approval.plan is not None:
                return await self._review(approval.plan, approval.reason)
            self.asked_about_commands |= approval.call.name == "bash" and approval.grant is not None
            chosen = await self._decide(approval)
        if approval.diff and chosen.answer != "deny":
            self._transcript.calls.reviewed(approval.call)
        if chosen.answer == "session":
            self._transcript.remark(f"Allowed for this session: {one_line(approval.grant or '', 200)}")
        return chosen

    async def ask(self, question: Question) -> str:
        options = {str(number): option for number, option in enumerate(question.options, 1)}
        rows = render(question.text, self._transcript.width - 2)
        rows += [Text.assemble((f"{number}. ", "cyan"), styled(option)) for number, option in options.items()]
        async with self._turns:
            self._screen.ring()
            self._panel("The agent asks", rows)
            answer = await self._choose("A number, or your own answer?" if options else "Your answer?", [])
        answer = options.get(answer.strip(), answer)
        self._transcript.echo(answer)
        return answer

    async def pick(self, title: str, options: Mapping[str, str], *, open_ended: bool = False) -> str | None:
        """One of the values in `options`, which are shown by their labels. None if the user leaves it."""
        async with self._turns:
            return await self._pick(Picker(title, options, open_ended=open_ended))

    async def edit_line(self) -> None:
        """No question can take the line meanwhile. Raises `UsageError`."""
        async with self._turns:
            self._screen.editor.replace(await visual.edit(self._screen.editor.text))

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
            scope = "For the session or always" if approval.savable else "For the session"
            notes.append(verbatim(f"{scope}, this would allow {approval.grant}", "dim"))
            choices.insert(1, ("s", "yes, for the session"))
        if approval.savable:
            choices.insert(2, ("a", "yes, always in this project"))
        rows = self._panel(name, [*details[: len(details) - len(hidden)], *notes])
        # Blank lines can push the part that matters off the screen.
        question = f"Allow {name}?" + (f" It is {rows:,} rows long." if rows > _SCREENFUL else "")
        while True:
            more = [("m", f"show {count(len(hidden), 'more line')}")] if hidden else []
            answer = (await self._choose(question, choices + more)).strip()
            chosen = decision(_SHORT.get(answer.lower(), answer))
            if answer.lower() == "m" and hidden:
                self._panel(name, hidden)
                hidden = []
            elif {"session": approval.grant, "always": approval.savable}.get(chosen.answer, True):
                return chosen

    async def _review(self, plan: str, reason: str) -> Decision:
        providers, provider, shown = self._transcript.providers, None, ""
        choices = [
            ("y", "yes, and ask before each edit"),
            ("s", "yes, and accept edits for the session"),
            ("e", "edit it first"),
            *[("p", "choose another provider to carry it out")] * (len(providers) > 1),
            ("n", "no, or type what to change"),
        ]
        while True:
            if plan != shown:
                rows = render(shown := plan, self._transcript.width - 2)
                self._panel("The plan", [*rows, styled(one_line(reason, 300), "dim")])
            question = f"Have {provider} carry it out?" if provider else "Carry it out?"
            answer = (await self._choose(question, choices)).strip()
            if answer.lower() == "e":
                try:
                    plan = (await visual.edit(plan)).strip() or plan
                except UsageError as error:
                    self._transcript.remark(str(error), "red")
            elif answer.lower() == "p":
                provider = await self._pick(Picker("Who carries it out?", providers)) or provider
            elif answer.lower() not in ("a", "always", "save"):
                chosen = decision(_SHORT.get(answer.lower(), answer))
                if chosen.reason:
                    self._transcript.echo(chosen.reason)
                return replace(chosen, plan=plan, provider=provider)

    async def _pick(self, picker: Picker) -> str | None:
        return await self._screen.editor.pick(picker, self._screen.redraw)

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
    if not approval.diff:
        return argument_rows(approval.call)
    path = str(approval.call.arguments.get("path", "")).removeprefix(f"{cwd}/")
    return [verbatim(path, "bold"), *diff_rows(approval.diff)]
