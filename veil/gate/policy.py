"""What one agent may do in one permission mode. Nothing here asks, runs or changes anything."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from veil.core.errors import SettingsError, ToolError
from veil.core.messages import JsonObject
from veil.core.redaction import Redactor
from veil.core.tasks import PermissionMode
from veil.core.tools import Confinement, ToolSpec
from veil.gate.mcp_paths import named_files
from veil.gate.names import NAMING
from veil.gate.paths import WILDCARD, Location, below, locate, split_pattern
from veil.gate.protected import Protected, logins
from veil.gate.rules import Rule, host_of
from veil.gate.rulings import ALLOW, Ruling, strictest
from veil.settings import skills
from veil.settings.agent import Agent
from veil.settings.inherited.setup import InheritedRule, Sources
from veil.settings.logins import logins_folder
from veil.settings.places import SNAPSHOTS, project_of, repository_of, worktree_of

if TYPE_CHECKING:
    from veil.settings.loading import Configuration

_PLANNING = Ruling("deny", "Plan mode changes nothing. Read and search, then present a plan to the user.")
_LOGIN = Ruling("deny", "That file holds a login, which no agent may touch.")
_READING = ToolSpec("read_file", "", {}, "read")
_WRITING = ToolSpec("write_file", "", {}, "write")
_LOOKING = tuple(ToolSpec(name, "", {}, "read") for name in ("read_file", "grep", "glob", "list_dir"))
_SAVED_OUTPUT = re.compile(r"\w+/\w+/output-\d+\.log")
"""Where in Veil's `run` folder bash saves the output that it cuts."""


class Policy:
    """Raises `SettingsError` if one of the agent's rules is malformed."""

    def __init__(
        self,
        agent: Agent,
        mode: PermissionMode,
        *,
        root: Path,
        cwd: Path,
        home: Path,
        settings_files: Iterable[Path] = (),
        secrets: Iterable[str] = (),
        private_web: bool = False,
        sources: Sources | None = None,
    ) -> None:
        self.mode, self.sandbox = mode, agent.sandbox
        self.root, self.cwd, self._home = (os.path.realpath(path) for path in (root, cwd, home))
        self._agent, self._settings_files = agent, tuple(settings_files)
        self._redact, self._private_web = Redactor(secrets), private_web
        self._logins = logins() | set(locate(str(logins_folder(home)), "/"))
        self.pre_hooks = agent.hooks.get("PreToolUse", ()), agent.hooks.get("PermissionRequest", ())
        rules = agent.permissions
        self.allow = [Rule(text, self.root, self.cwd, restricts=False) for text in rules.allow]
        self._restrictions = [
            (Rule(text, self.root, self.cwd, restricts=True), ruling)
            for text, ruling in (
                *((text, Ruling("deny", f"The rule {text} denies this.")) for text in rules.deny),
                *((text, Ruling("ask", f"The rule {text} asks for approval.")) for text in rules.ask),
            )
        ]
        self._sources, self._own = sources, [rule for rule, _ in self._restrictions]
        self.unenforced: list[str] = []
        """A warning for each inherited deny or ask rule that is malformed."""
        for inherited in agent.inherited_rules:
            self._inherit(inherited)
        self._restrictions.sort(key=lambda entry: entry[1].action != "deny")

    def _inherit(self, inherited: InheritedRule) -> None:
        action, source = inherited.action, inherited.source
        try:
            rule = Rule(inherited.text, self.root, self.cwd, restricts=action != "allow")
        except SettingsError as error:
            if action != "allow":
                self.unenforced.append(f"{source}: a {action} rule is not enforced. {error}")
            return
        if action == "allow":
            self.allow.append(rule)
        else:
            says = "denies this" if action == "deny" else "asks for approval"
            self._restrictions.append((rule, Ruling(action, f"The rule {rule.text} in {source} {says}.")))

    @classmethod
    def of(cls, config: "Configuration", agent: Agent, mode: PermissionMode) -> Self:
        return cls(
            agent,
            mode,
            root=config.root,
            cwd=config.cwd,
            home=config.home,
            settings_files=config.files,
            secrets=config.secrets(),
            private_web=config.settings.web.allow_private,
            sources=config,
        )

    def judge(self, spec: ToolSpec, arguments: JsonObject) -> Ruling:
        """Raises `ToolError` if the path or URL in the arguments is none."""
        key = spec.subject or NAMING.get(spec.name)
        subject = str(arguments.get(key) or "") if key else ""
        try:
            if spec.effect in ("read", "write"):
                if spec.name == "glob":  # Its pattern can lead out of its folder.
                    subject = str(Path(subject, split_pattern(str(arguments.get("pattern", "")))[0]))
                location = locate(subject, self.cwd)
                ruling = self.judge_file(spec, location)
                if spec.name == "delete_file":  # It removes a link, not what the link leads to.
                    link = Path(subject)
                    itself = str(Path(locate(str(link.parent), self.cwd).real, link.name))
                    return strictest((ruling, self.judge_file(spec, location._replace(real=itself))))
                return ruling
            if spec.effect == "shell":
                return self._judge_command(spec, subject)
            if self.mode == "plan" and spec.effect == "internal" and arguments.get("worktree"):
                return _PLANNING  # It would make a branch, and run git's hooks.
            return strictest((self._judge_other(spec, subject), *self._judge_named_files(spec, arguments)))
        except ValueError as error:
            raise ToolError(f"The {spec.subject} for {spec.name} cannot be used: {error}.") from None

    def may_write(self, spec: ToolSpec, arguments: JsonObject) -> bool:
        """Whether a call can change a file. For a command, finding out can take a while."""
        if spec.effect != "shell":
            unknown = spec.effect == "unknown" and not (spec.parallel or spec.claims_read_only)
            return unknown or spec.effect == "write" or spec.name == "memory_write"
        from veil.gate import commands, shell

        text = str(arguments.get(spec.subject or "") or "")
        return bool(text) and (spec.name == "process" or not commands.only_reads(self, shell.parse(text)))

    def restrictions(self, spec: ToolSpec) -> Iterator[tuple[Rule, Ruling]]:
        """The deny rules and then the ask rules for a tool, each with what it says when it matches."""
        return ((rule, ruling) for rule, ruling in self._restrictions if rule.covers(spec))

    @property
    def restricting(self) -> list[tuple[Rule, Ruling]]:
        """Those for every tool."""
        return self._restrictions

    def judge_file(self, spec: ToolSpec, location: Location) -> Ruling:
        writes = spec.effect == "write"
        ruling = self.restrict_file(spec, location, bare_rules=True)
        if writes:
            ruling = strictest((ruling, _PLANNING if self.mode == "plan" else self.protect(location)))
        if ruling is not ALLOW or self.mode == "bypassPermissions":
            return ruling
        inside = self.in_project(location.real)
        if inside and (not writes or self.mode == "acceptEdits"):
            return ALLOW
        if any(rule.covers(spec) and rule.matches_path(location) for rule in self.allow):
            return ALLOW
        if inside:
            return Ruling("ask", "It changes a file in the project.", ("write_file(./**)",))
        if not writes and any(below(location.real, folder) is not None for folder in self._skill_folders):
            return ALLOW
        if not writes and _SAVED_OUTPUT.fullmatch(below(location.real, f"{self._home}/run") or ""):
            return ALLOW
        grant = f"{'write_file' if writes else 'read_file'}({location.real})"
        return Ruling("ask", f"{location.real} is outside the project.", (grant,), not WILDCARD.search(grant))

    def may_read(self, location: Location) -> bool:
        return not self.is_hidden(location) and self.judge_file(_READING, location) is ALLOW

    def is_hidden(self, location: Location) -> bool:
        """Whether a rule keeps this file from any of the tools that read, search or list."""
        return self.restrict_file(_READING, location, bare_rules=True) is not ALLOW or any(
            rule.path and rule.matches_path(location) for rule in self._search_rules
        )

    @property
    def hides_files(self) -> bool:
        return bool(self._search_rules) or any(map(self.in_project, self._logins))

    @cached_property
    def _search_rules(self) -> list[Rule]:
        return [rule for rule, _ in self._restrictions if any(map(rule.covers, _LOOKING))]

    def restrict_file(self, spec: ToolSpec, location: Location, *, bare_rules: bool = False) -> Ruling:
        """What the deny and ask rules say. A file that may not be read may not be changed either."""
        if any(below(path, login) is not None for path in set(location) for login in self._logins):
            return _LOGIN
        names = [location, *(Location(copy, copy) for copy in self._copies(location.real))]
        for rule, ruling in self._restrictions:
            applies = (
                rule.covers(spec) if rule.path is None else rule.tool == "read_file" or rule.covers(spec)
            )
            if applies and (bare_rules or rule.path) and any(map(rule.matches_path, names)):
                return ruling
        return ALLOW

    def protect(self, location: Location) -> Ruling:
        """The ruling on a change to this file that no mode, rule or grant can lift."""
        if location in self._protected:
            return Ruling("ask", f"{location.written} is one of the files that control what agents may do.")
        return ALLOW

    def in_project(self, path: str) -> bool:
        return below(path, self.root) is not None

    def _judge_command(self, spec: ToolSpec, command: str) -> Ruling:
        from veil.gate import commands  # It imports tree-sitter.

        if spec.name != "process":
            return strictest(commands.judge(self, spec, command))
        rulings = [ruling for rule, ruling in self.restrictions(spec) if rule.tool != "bash"]
        if not command:
            return strictest(rulings)
        rulings += commands.judge_input(self, spec, command)
        if self.mode == "plan":  # The process may have started with wider rights.
            rulings.append(_PLANNING)
        free = self.mode == "bypassPermissions" or self.sandbox.mode != "off"
        if not (free or any(rule.pattern is None and rule.covers(spec) for rule in self.allow)):
            rulings.append(Ruling("ask", "It types into a running process.", (spec.name,)))
        return strictest(rulings)

    def _judge_other(self, spec: ToolSpec, subject: str) -> Ruling:
        grant = f"web_fetch({host_of(subject)})" if spec.name == "web_fetch" else spec.name
        rulings = [ruling for rule, ruling in self.restrictions(spec) if rule.matches_subject(subject)]
        if self.mode == "plan" and spec.effect == "unknown" and not spec.parallel:
            rulings.append(_PLANNING)
        if rulings or spec.effect == "internal" or self.mode == "bypassPermissions":
            return strictest(rulings)
        if any(rule.covers(spec) and rule.matches_subject(subject) for rule in self.allow):
            return ALLOW
        return Ruling("ask", f"No rule allows {grant}.", (grant,))

    def _judge_named_files(self, spec: ToolSpec, arguments: JsonObject) -> Iterator[Ruling]:
        """What restricts a file holds for an MCP server too, as far as the arguments show it."""
        for location, sure in named_files(arguments, (self.cwd, *spec.folders)) if spec.folders else ():
            writes = sure and not spec.claims_read_only
            yield self.restrict_file(_WRITING if writes else _READING, location)
            if writes:
                yield self.protect(location)

    def forbids(self, spec: ToolSpec) -> bool:
        """Whether a rule denies every call of this tool."""
        return any(r.pattern is None and ruling.action == "deny" for r, ruling in self.restrictions(spec))

    def hides(self, spec: ToolSpec, arguments: JsonObject) -> Callable[[Path], bool]:
        """Which files an approved call must leave out of what it lists or finds, by their real paths."""

        def hidden(path: Path) -> bool:
            ruling = self.restrict_file(spec, Location(str(path), str(path)))
            if ruling.action != "ask":
                return ruling.action == "deny"
            # If the call itself names such a file, the user has been asked about it.
            return ruling is not self.restrict_file(
                spec, locate(arguments.get(spec.subject or "", ""), self.cwd)
            )

        return hidden

    def enforceable_on_twin(self, spec: ToolSpec) -> bool:
        """Whether a CLI's own version of a tool keeps to this policy, given that the gate sees each call."""
        if spec.name == "web_fetch":
            return self._private_web and not any(rule.pattern for rule, _ in self.restrictions(spec))
        if spec.effect not in ("read", "write"):
            return True
        # The gate sees which folder is searched, but not which files.
        if spec.name in ("grep", "glob", "list_dir") and (
            any(rule.path for rule, _ in self.restrictions(spec)) or any(map(self.in_project, self._logins))
        ):
            return False
        return self.against_file_twins is None

    @cached_property
    def against_file_twins(self) -> str | None:
        """Why the CLIs may not use their own tools for reading and editing files, as a clause."""
        for rule, _ in self._restrictions:
            if rule.tool == "read_file" and rule.path is None:
                return f"the rule {rule.text} restricts reading every file"
        # A CLI copies what it reads, and these are the places where projects usually keep a key.
        settings = (path for path in self._settings_files if self.in_project(os.path.realpath(path)))
        for path in sorted({*settings, *Path(self.root).glob(".env*"), *Path(self.cwd).glob(".env*")}):
            if self.restrict_file(_READING, locate(str(path), self.cwd)).action == "deny":
                continue
            with suppress(OSError):
                if path.is_file() and self._redact(text := path.read_text(errors="replace")) != text:
                    return f"{path} holds a provider's key, and no rule denies reading it"
        return None

    @property
    def has_read_rules(self) -> bool:
        return any(rule.tool == "read_file" for rule, _ in self._restrictions)

    def restricts_reading(self, path: Path) -> bool:
        """Whether a rule denies reading this file, or asks first."""
        return self.restrict_file(_READING, locate(str(path), self.cwd)) is not ALLOW

    def unguardable(self) -> str | None:
        """Why an engine whose tools do not pass the gate would break this policy."""
        if self._own:
            return f"it cannot enforce the rule {self._own[0].text}"
        if self.sandbox.mode != "off":
            return "it cannot run its commands in Veil's sandbox"
        if self.mode == "plan":
            return "it cannot enforce plan mode"
        if self._agent.tools is not None and "*" not in self._agent.tools:
            return f"it cannot keep to the tools of the agent {self._agent.name}"
        return None

    @property
    def inherits_restrictions(self) -> bool:
        return len(self._restrictions) > len(self._own)

    def keeps_from_model(self, path: Path) -> str | None:
        """Why a file may not enter a prompt, if it may not. Nobody can be asked at that point."""
        ruling = self.restrict_file(_READING, locate(str(path), self.cwd))
        return None if ruling is ALLOW else ruling.reason

    def confinement(self) -> Confinement | None:
        """The sandbox for a command that starts now."""
        if self.sandbox.mode == "off":
            return None
        folders = [".", *self.sandbox.writable] if self.sandbox.mode == "workspace" else self.sandbox.writable
        writable = (
            () if self.mode == "plan" else tuple(Path(locate(name, self.root).real) for name in folders)
        )
        secret = {*self._logins, *([f"{self._home}/{SNAPSHOTS}"] if self.has_read_rules else [])}
        masked = self._existing("read") | {Path(path) for path in secret if Path(path).exists()}
        protected = {*self._protected.paths(), *self._existing("write")}
        return Confinement(writable, self.sandbox.network, tuple(sorted(protected)), tuple(sorted(masked)))

    def _existing(self, effect: str) -> set[Path]:
        """The files and folders that rules now keep from being read, or from being written."""
        tools = ("read_file",) if effect == "read" else ("write_file", "edit_file", "delete_file")
        patterns = [rule.path for rule, _ in self._restrictions if rule.path and rule.tool in tools]
        found: set[Path] = set()
        pending = list({folder for pattern in patterns for folder in pattern.folders})
        while pending:
            path = pending.pop()
            if any(pattern.matches(path) for pattern in patterns):
                found.add(Path(path))
            elif path != "/":
                with suppress(OSError), os.scandir(path) as entries:
                    for entry in entries:
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)
                        elif any(pattern.matches(entry.path) for pattern in patterns):
                            found.add(Path(entry.path))
        found |= {Path(copy) for path in found for copy in self._copies(str(path), everywhere=True)}
        return {path.resolve() for path in found if path.exists()}

    def _copies(self, path: str, *, everywhere: bool = False) -> list[str]:
        """In a worktree: the same file in the project and in this worktree, or in all of them."""
        if self._worktree is None:
            return []
        own, top = self._worktree
        name = below(path, str(worktree_of(Path(path)) or top))
        folders = own.parent.glob("*/") if everywhere else [own]
        return [f"{folder}/{name}" for folder in (top, *folders)] if name else []

    @cached_property
    def _worktree(self) -> tuple[Path, Path] | None:
        """The one that the agent works in, and the folder that it is a copy of."""
        own, project = worktree_of(Path(self.root)), project_of(Path(self.root))
        return None if own is None else (own, repository_of(project) or project)

    @cached_property
    def _protected(self) -> Protected:
        return Protected(self.root, self.cwd, self._home, self._settings_files, self._agent, self._sources)

    @cached_property
    def _skill_folders(self) -> set[str]:
        """The user's skills, whose files may be read unasked. Many are links to elsewhere."""
        if self._sources is None:
            return {f"{self._home}/skills"}
        return set(map(os.path.realpath, skills.folders(self._sources)))
