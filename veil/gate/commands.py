"""The policy's rulings on the parts of a shell command."""

# ruff: noqa: SIM905

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import TYPE_CHECKING

from veil.core.tools import ToolSpec
from veil.gate.paths import WILDCARD, Location, locate
from veil.gate.rules import Rule
from veil.gate.rulings import Ruling
from veil.gate.shell import Script, parse
from veil.gate.wrappers import Command, Word, Words, find_actions, program, spellings
from veil.settings.places import expand_user

if TYPE_CHECKING:
    from veil.gate.policy import Policy

_READ = ToolSpec("read_file", "", {}, "read")
_WRITE = ToolSpec("write_file", "", {}, "write")
_NO_FILES = frozenset({"echo", "printf"})
_READERS = frozenset(
    "[ [[ cat cd cmp diff du file grep head jq less ls pushd realpath rg stat tail test tree wc".split()
)
_WRITERS = frozenset("chmod chown cp dd install ln mkdir mv rm rmdir shred tee touch truncate unlink".split())
_WITH_SUBCOMMANDS = frozenset({"git", "cargo", "go", "make", "npm", "pnpm", "yarn"})
_EXCLUDING = frozenset({"--exclude", "--exclude-dir", "--ignore", "-name", "-path"})
_INTERPRETER = re.compile(r"(ba|z)?sh|source|python[\d.]*|pytest|node|ruby|perl")
_TIMER = re.compile(r"^(time|timeout [\d.]+[smh]?) ")
_MOST_FOLDERS = 16
_MOST_MATCHES = 1000
_DEEPEST_GLOB = 2
_LONGEST_PATH = 1024


def judge(policy: "Policy", spec: ToolSpec, source: str) -> Iterator[Ruling]:
    script = parse(source)
    folders = _folders(script, policy.cwd)
    yield from _restrictions(policy, spec, source, script)
    if script.too_big and policy.sandbox.mode == "off":
        yield Ruling("ask", f"Veil cannot check this command: {script.doubt}. Split it, or use write_file.")
    for command in script.commands:
        yield from _named_files(policy, command, folders)

    allow = [rule for rule in policy.allow if rule.covers(spec)]
    trusted = (
        policy.mode == "bypassPermissions"
        or policy.sandbox.mode != "off"
        or any(rule.pattern is None or rule.written == source.strip() for rule in allow)
    )
    whole = (f"bash({source.strip()})",)
    for file_spec, targets in ((_READ, script.reads), (_WRITE, script.writes)):
        for target in targets:
            for location in _locations(target, folders):
                ruling = policy.judge_file(file_spec, location)
                if not ruling.grants or not trusted:
                    yield ruling
            if not (trusted or (target.known and None not in folders)):
                yield Ruling("ask", f"Where {target.text} leads is only known when the command runs.", whole)
    if trusted:
        return
    if why := script.doubt or script.caveat:
        yield Ruling("ask", f"Veil cannot tell what this command does: {why}.", whole)
    else:
        yield from _permissions(policy, allow, script, folders, whole)


def _restrictions(policy: "Policy", spec: ToolSpec, source: str, script: Script) -> Iterator[Ruling]:
    forms = [words for command in script.commands for words in spellings(command.words)]
    texts = [" ".join(source.split()), *(Command(words).text for words in forms)]
    starts = [start for words in forms if (start := _known_start(words))]
    for rule, ruling in policy.restrictions(spec):
        if any(map(rule.matches_text, texts)):
            yield ruling
        elif script.doubt or any(rule.might_match(*start) for start in starts):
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
    policy: "Policy",
    allow: Sequence[Rule],
    script: Script,
    folders: Sequence[str | None],
    whole: tuple[str, ...],
) -> Iterator[Ruling]:
    actions = [Command(words) for command in script.commands for words in find_actions(command.words)]
    commands = script.commands + actions
    if all(folder and policy.in_project(folder) for folder in folders):
        commands = [command for command in commands if command.words[0].text != "cd"] or commands
    if not commands:
        yield Ruling("ask", "No rule allows this command.", whole)
    for command in commands:
        texts = {command.text, _TIMER.sub("", command.text)}
        if " " in command.words[0].text or not any(rule.matches_text(t) for rule in allow for t in texts):
            yield Ruling("ask", f"No rule allows `{command.text[:200]}`.", (_grant(command),))


def _grant(command: Command) -> str:
    name, *rest = command.words
    if name.text in _WITH_SUBCOMMANDS and rest and re.fullmatch(r"[a-z][\w-]*", rest[0].text):
        return f"bash({name.text} {rest[0].text} *)"
    quoted = (
        repr(word.text) if word.known and re.search(r"[\s*$]", word.text) else word.text
        for word in command.words
    )
    return f"bash({' '.join(quoted)})"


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


def _named_files(policy: "Policy", command: Command, folders: Sequence[str | None]) -> Iterator[Ruling]:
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
