"""The policy's rulings on the parts of a shell command."""

# ruff: noqa: SIM905

import glob
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice, pairwise
from typing import Protocol

from veil.core.tasks import PermissionMode
from veil.core.tools import ToolSpec
from veil.gate import grants, readonly
from veil.gate.paths import WILDCARD, Location, locate
from veil.gate.rules import Rule
from veil.gate.rulings import ALLOW, Ruling
from veil.gate.shell import Script, parse
from veil.gate.wrappers import Command, Word, Words, find_actions, program, spellings
from veil.settings.places import expand_user
from veil.settings.sections import Sandbox

_READ = ToolSpec("read_file", "", {}, "read")
_WRITE = ToolSpec("write_file", "", {}, "write")
_NO_FILES = frozenset({"echo", "printf"})
_READERS = frozenset(
    "[ [[ cat cd cmp diff du file grep head jq less ls pushd realpath rg stat tail test tree wc".split()
)
_WRITERS = frozenset("chmod chown cp dd install ln mkdir mv rm rmdir shred tee touch truncate unlink".split())
_TEXTUAL = frozenset("awk basename cut dirname find sed sort tr uniq which".split())
_OUTPUT = re.compile(r"-o$|--?[\w-]*(cache|dest|html|log|out|prefix|report|target|te?mp|xml)[\w-]*$")
"""Options that usually name where to write."""
_PLANNING = Ruling(
    "deny",
    "Plan mode runs only commands that are known to just read inside the project. Use other tools.",
)
_EXCLUDING = frozenset({"--exclude", "--exclude-dir", "--ignore", "-name", "-path"})
_INTERPRETER = re.compile(r"(ba|z)?sh|source|python[\d.]*|pytest|node|ruby|perl")
_TIMER = re.compile(r"^(time|timeout [\d.]+[smh]?) ")
_MOST_FOLDERS = 16
_MOST_MATCHES = 1000
_DEEPEST_GLOB = 2
_LONGEST_PATH = 1024


class FilePolicy(readonly.Sight, Protocol):
    """What judging a command needs of a `Policy`: its rules, and its rulings on single files."""

    mode: PermissionMode
    sandbox: Sandbox
    cwd: str
    allow: list[Rule]

    def restrictions(self, spec: ToolSpec) -> Iterator[tuple[Rule, Ruling]]: ...

    def judge_file(self, spec: ToolSpec, location: Location) -> Ruling: ...

    def restrict_file(self, spec: ToolSpec, location: Location) -> Ruling: ...

    def protect(self, location: Location) -> Ruling: ...


def judge(policy: FilePolicy, spec: ToolSpec, source: str) -> Iterator[Ruling]:
    script = parse(source)
    folders = _folders(script, policy.cwd)
    yield from _restrictions(policy, spec, source, script)
    if script.too_big and policy.sandbox.mode == "off":
        yield Ruling("ask", f"Veil cannot check this command: {script.doubt}. Split it, or use write_file.")
    for command in script.commands:
        yield from _named_files(policy, command, folders)

    if policy.mode == "plan" and policy.sandbox.mode == "off" and not only_reads(policy, script):
        yield _PLANNING
    allow = [rule for rule in policy.allow if rule.covers(spec)]
    trusted = (
        policy.mode == "bypassPermissions"
        or policy.sandbox.mode != "off"
        or any(rule.pattern is None or rule.written == source.strip() for rule in allow)
    )
    whole = f"bash({source.strip()})"
    for file_spec, targets in ((_READ, script.reads), (_WRITE, script.writes)):
        for target in targets:
            for location in _locations(target, folders):
                ruling = policy.judge_file(file_spec, location)
                if not ruling.grants or not trusted:
                    yield ruling
            if not (trusted or (target.known and None not in folders)):
                yield _ask(f"Where {target.text} leads is only known when the command runs.", whole)
    if trusted:
        return
    if why := script.doubt or script.caveat:
        yield _ask(f"Veil cannot tell what this command does: {why}.", whole)
    else:
        yield from _permissions(policy, allow, script, folders, whole)


def only_reads(policy: FilePolicy, script: Script) -> bool:
    """Whether the script is known to do no more than read inside the project."""
    folders = _folders(script, policy.cwd)
    unclear = script.doubt or script.caveat or None in folders or not all(w.known for w in script.reads)
    acting = _acting(policy, script, script.commands, folders)
    return not (unclear or script.writes or not script.commands or any(acting))


def judge_input(policy: FilePolicy, spec: ToolSpec, text: str) -> Iterator[Ruling]:
    """What is typed into a process may be a command, or in any other language."""
    script = parse(text)
    yield from _restrictions(policy, spec, text, script, certain=True)
    for command in script.commands:
        yield from _named_files(policy, command, [policy.cwd])


def _ask(reason: str, exact_grant: str) -> Ruling:
    return Ruling("ask", reason, (exact_grant,), savable="*" not in exact_grant)


def _restrictions(
    policy: FilePolicy, spec: ToolSpec, source: str, script: Script, *, certain: bool = False
) -> Iterator[Ruling]:
    forms = [words for command in script.commands for words in spellings(command.words)]
    texts = [" ".join(source.split()), *(Command(words).text for words in forms)]
    starts = [start for words in forms if (start := _known_start(words))]
    for rule, ruling in policy.restrictions(spec):
        if any(map(rule.matches_text, texts)):
            yield ruling
        elif not certain and (script.doubt or any(rule.might_match(*start) for start in starts)):
            why = script.doubt or "an argument is computed"
            yield Ruling("ask", f"Veil cannot check this command against the rule {rule.text}: {why}.")


def _known_start(words: Words) -> tuple[str, str] | None:
    """The words before the first that is computed, if one is, and a glob for what that may become."""
    for index, word in enumerate(words):
        if not word.known:
            shape = word.text if word.is_glob else re.split(r"[^\w./-]", word.text)[0] + "*"
            return Command(words[:index]).text, shape
    return None


def _permissions(
    policy: FilePolicy, allow: Sequence[Rule], script: Script, folders: Sequence[str | None], whole: str
) -> Iterator[Ruling]:
    actions = [Command(words) for command in script.commands for words in find_actions(command.words)]
    if not script.commands:
        yield _ask("No rule allows this command.", whole)
    unmatched = []
    for command in script.commands + actions:
        if rules := [rule for rule in allow if _allows(rule, command)]:
            yield from _reach(policy, command, folders, rules)
        else:
            unmatched.append(command)
    for command in _acting(policy, script, unmatched, folders):
        reason, grant = f"No rule allows `{command.text[:200]}`.", grants.wide(command)
        if grant is None:
            yield _ask(reason, grants.exact(command))
        else:
            yield from list(_reach(policy, command, folders, ())) or [Ruling("ask", reason, (grant,))]


def _allows(rule: Rule, command: Command) -> bool:
    """A rule must spell out the variables that a command is given."""
    if " " in command.words[0].text:
        return False
    if not all(word.known and " " not in word.text for word in command.assignments):
        return rule.written == grants.exact(command)[len("bash(") : -1]
    start = [word.text for word in command.assignments]
    names = [text.partition("=")[0] for text in (rule.pattern or "").split()[: len(start)]]
    return names == [text.partition("=")[0] for text in start] and any(
        rule.matches_text(" ".join([*start, text])) for text in {command.text, _TIMER.sub("", command.text)}
    )


def _acting(
    policy: FilePolicy, script: Script, commands: Sequence[Command], folders: Sequence[str | None]
) -> Iterator[Command]:
    """Those of the commands that may do more than read inside the project."""
    known = [folder for folder in folders if folder and policy.in_project(folder)]
    settled = len(known) == len(folders) and not (script.loops and len(folders) > 1)
    for command in commands:
        reads = (not script.feeds_variable and readonly.only_reads(command.words, f, policy) for f in known)
        if command.assignments or not (settled and (command.words[0].text == "cd" or all(reads))):
            yield command


def _reach(
    policy: FilePolicy, command: Command, folders: Sequence[str | None], rules: Sequence[Rule]
) -> Iterator[Ruling]:
    """A rule's `*` does not stand for a path that the program might write to, and the agent may not."""
    name = program(command.words)
    if name in _READERS or name in _NO_FILES or (name in _TEXTUAL and not _changes(command)):
        return
    if any("*" not in (rule.pattern or "") for rule in rules):
        return
    spelled = [word for rule in rules for word in (rule.pattern or "").split() if word.strip("*")]
    for before, word in pairwise(command.words):
        if "://" in word.text or (".." not in word.text and any(fnmatchcase(word.text, w) for w in spelled)):
            continue
        option, equals, value = word.text.partition("=")
        is_output = bool(
            _OUTPUT.match(option) if equals and option.startswith("-") else _OUTPUT.match(before.text)
        )
        if word.text.startswith("-") and not equals:
            is_output, value = False, "" if word.text.startswith("--") else word.text[2:]
        elif not equals:
            value = word.text
        for text in filter(None, {value, *re.split("[=:,]", value)[:8]}):
            if why := _out_of_reach(policy, word._replace(text=text), folders, is_output=is_output):
                yield _ask(f"`{name}` is given {text[:200]}, {why}.", grants.exact(command))


def _changes(command: Command) -> bool:
    return any(
        re.match(r"-(delete|fprint|fls|[a-zA-Z]?[io]$|i\.|-in-place|-output)", w.text) for w in command.words
    )


def _out_of_reach(
    policy: FilePolicy, word: Word, folders: Sequence[str | None], *, is_output: bool
) -> str | None:
    def is_guarded(location: Location) -> bool:
        return policy.restrict_file(_WRITE, location) is not ALLOW or policy.protect(location) is not ALLOW

    if is_output and not (word.known or word.is_glob):
        return "which is only known when the command runs"
    for location in _locations(word, folders):
        if policy.in_project(location.real):
            if is_output and (is_guarded(location) or readonly.may_hold([location.real], is_guarded)):
                return "where a rule restricts writing"
        # Text such as /api/users only looks like a path.
        elif is_output or os.path.lexists("/".join(location.real.split("/")[:2])):
            device = re.fullmatch(r"/dev/(null|std(in|out|err))", location.written)
            if not device and policy.judge_file(_WRITE, location) is not ALLOW:
                return "which is outside the project"
    return None


def _folders(script: Script, cwd: str) -> list[str | None]:
    """Every folder that a part of the script may run in. None stands for one that is not known."""
    folders: list[str | None] = [cwd]
    for command in script.commands:
        for name, *rest in spellings(command.words):
            if name.text not in ("cd", "pushd", "popd"):
                continue
            if len(rest) != 1 or not rest[0].known or rest[0].text == "-" or len(folders) > _MOST_FOLDERS:
                folders.append(None)
            else:
                folders += [path for place in _locations(rest[0], folders) for path in place]
            folders = list(dict.fromkeys(folders))
    return folders


def _locations(word: Word, folders: Sequence[str | None]) -> Iterator[Location]:
    text = re.sub(r"^\$\{?HOME\}?(?=/)", "~", re.sub(r"^\$\{?PWD\}?(?=/)", ".", word.text))
    if len(text) > _LONGEST_PATH or "\0" in text:
        return
    for folder in filter(None, folders):
        location = locate(text, folder)
        yield location
        if word.is_glob and sum(bool(WILDCARD.search(name)) for name in text.split("/")) <= _DEEPEST_GLOB:
            pattern = expand_user(text)
            for match in islice(glob.iglob(pattern, root_dir=folder), _MOST_MATCHES):  # noqa: PTH207
                yield locate(match, folder)


def _named_files(policy: FilePolicy, command: Command, folders: Sequence[str | None]) -> Iterator[Ruling]:
    """Restrictions on the files among the arguments. Nothing is allowed by this."""
    name, words = program(command.words), command.words
    if name in _NO_FILES:
        return
    names = set(map(program, spellings(words)))
    options = " ".join(word.text for word in words if word.text.startswith("-"))
    in_place = bool(names & {"sed", "perl"}) and re.search(r"(^| )(-[a-zA-Z]*i|--in-place)", options)
    writes = bool(in_place or names & _WRITERS)
    copies = name == "cp" and not re.search(r"(^| )(-[a-zA-Z]*t|--target)", options)
    for before, word in pairwise(words):
        text = re.sub(r"^(-*[\w-]+=)?@?", "", word.text)
        if text[:1] in ("", "-") or word.text.startswith("--exclude") or before.text in _EXCLUDING:
            continue
        is_script = word is words[1] and _INTERPRETER.fullmatch(name) is not None
        only_read = name in _READERS or is_script or (copies and word is not words[-1])
        for location in _locations(word._replace(text=text), folders):
            if writes and not only_read:
                yield policy.restrict_file(_WRITE, location)
            elif os.path.lexists(location.written):
                yield policy.restrict_file(_READ, location)
            if not only_read:
                yield policy.protect(location)
