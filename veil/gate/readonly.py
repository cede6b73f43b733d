"""Commands that only read inside the project. Any flag that is not listed here is a reason to ask."""

import glob
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from veil.gate import repository
from veil.gate.paths import Location, locate
from veil.gate.wrappers import Words

MOST_ENTRIES = 20_000
"""In a folder that is searched for files that a rule hides."""
_MOST_MATCHES = 1000


class Sight(Protocol):
    """What a policy lets an agent read unasked."""

    @property
    def hides_files(self) -> bool: ...

    def is_hidden(self, location: Location) -> bool: ...

    def may_read(self, location: Location) -> bool: ...

    def in_project(self, path: str) -> bool: ...


class _Usage(NamedTuple):
    flags: str = ""
    """Short flags. Those before a colon take a value, and those before a `?` may have one attached."""
    options: str = ""
    """Long ones. Those that end in `=` take a value, and the others may have one after `=`."""
    operands: Literal["files", "text", "pattern"] = "files"
    """With `pattern`, the first is text and the rest are files."""


_COUNTS = "0123456789"
_SEARCH = "count files-with-matches files-without-match fixed-strings ignore-case invert-match line-number "
_SEARCH += "no-filename only-matching quiet with-filename word-regexp line-regexp no-messages text "
_SEARCH += "regexp= max-count= context= after-context= before-context= "
_PROGRAMS = {
    "basename": _Usage(operands="text"),
    "cat": _Usage("AbeEnstTuv", "number show-all"),
    "cmp": _Usage("ls"),
    "comm": _Usage("123"),
    "cut": _Usage("b:c:d:f:s", "delimiter= fields= complement"),
    "diff": _Usage("abBciquwyU:", "brief color unified"),
    "dirname": _Usage(operands="text"),
    "du": _Usage("achkmsd:", "max-depth="),
    "false": _Usage(),
    "file": _Usage("bi", "mime mime-type"),
    "grep": _Usage(
        f"{_COUNTS}abcEFGhHiIlLnoPqrsvwxA:B:C:e:m:",
        _SEARCH + "color extended-regexp perl-regexp recursive include= exclude= exclude-dir=",
        "pattern",
    ),
    "head": _Usage(f"{_COUNTS}qvc:n:", "bytes= lines="),
    "jq": _Usage("acCejMrRsS", "compact-output raw-output slurp sort-keys", "pattern"),
    "ls": _Usage("1aAdFhilnprRsStu", "all almost-all color group-directories-first human-readable"),
    "nl": _Usage("b:n:s:v:w:"),
    "pwd": _Usage("LP"),
    "realpath": _Usage(),
    "rg": _Usage(
        "acFHiIlnNoPqsSuUvwxA:B:C:e:g:m:M:t:T:",
        _SEARCH
        + "color= files hidden no-ignore heading no-heading smart-case multiline column glob= iglob= type= "
        "type-not= max-depth= max-columns= sort=",
        "pattern",
    ),
    "sed": _Usage("nE", operands="pattern"),
    "sha256sum": _Usage(),
    "sort": _Usage("bdfghMnrsuVk:t:", "reverse unique numeric-sort"),
    "stat": _Usage("c:", "format="),
    "tac": _Usage(),
    "tail": _Usage(f"{_COUNTS}qvc:n:", "bytes= lines="),
    "tr": _Usage("cds", operands="text"),
    "tree": _Usage("adfFiI:L:P:", "dirsfirst gitignore noreport"),
    "true": _Usage(),
    "uniq": _Usage("cdiu"),
    "wc": _Usage("clLmw", "bytes chars lines words"),
    "which": _Usage("a", operands="text"),
}
_SCRIPTS = {
    "sed": re.compile(r"((\d+|\$)(,(\d+|\$))?p;? ?)+"),
    "jq": re.compile(r"(?!.*(env|ENV|import|include|modulemeta)).*", re.DOTALL),
}
_FIND_TESTS = re.compile(r"-(i?(name|path|regex)|type|(max|min)depth|size|m(time|min)|perm)")
_FIND_FLAGS = re.compile(r"[!()]|-(a|and|o|or|not|empty|prune|print0?|depth|quit)")

_SUMMARIES = "stat shortstat numstat name-only name-status summary no-patch"
_DIFFS = f"{_SUMMARIES} patch unified color no-color word-diff no-ext-diff no-textconv diff-filter= "
_DIFFS += "find-renames no-renames ignore-all-space ignore-space-change check minimal patience "
_HISTORY = _Usage(
    f"{_COUNTS}bipswM?U?n:G:S:",
    _DIFFS + "oneline graph all branches tags remotes decorate no-decorate abbrev-commit format pretty "
    "reverse follow first-parent merges no-merges date= since= until= after= before= author= grep= "
    "max-count= skip=",
)
_GIT = {
    "blame": _Usage("lswL:", "date= porcelain line-porcelain"),
    "branch": _Usage("arv", "all remotes verbose list show-current merged no-merged no-color sort="),
    "describe": _Usage("", "tags always long abbrev"),
    "diff": _Usage("bpswM?U?", _DIFFS + "cached staged quiet exit-code merge-base"),
    "grep": _Usage(f"{_COUNTS}cEFhHiIlLnoPqvwA:B:C:e:", _SEARCH + "cached color name-only", "pattern"),
    "log": _HISTORY,
    "ls-files": _Usage("cdmosz", "cached deleted modified others stage exclude-standard"),
    "merge-base": _Usage("", "is-ancestor"),
    "rev-parse": _Usage("q", "abbrev-ref short verify show-toplevel is-inside-work-tree git-dir"),
    "show": _HISTORY,
    "status": _Usage("bsu?z", "short branch porcelain untracked-files ignored"),
    "tag": _Usage("l", "list sort="),
}
_SHOWS_CONTENT = frozenset({"p", "U", "G", "S", "patch", "unified", "word-diff", "check"})


class _Matched(str):
    """A word that a glob gave. The shell may order such words otherwise, so each must be a file operand."""

    __slots__ = ()


@dataclass(slots=True)
class _Parsed:
    flags: set[str] = field(default_factory=set)
    operands: list[str] = field(default_factory=list)
    before_dashes: int | None = None
    """How many operands stand before `--`."""
    late_values: list[str] = field(default_factory=list)
    """Those of flags that follow an operand, which BSD's programs take for files."""


def only_reads(words: Words, folder: str, sight: Sight) -> bool:
    """Whether this command, run in that folder, changes nothing and shows only what may be read."""
    name = words[0].text
    if name == "echo":
        return all(word.known for word in words)
    if name == "printf":  # %n and -v set variables.
        plain = len(words) > 1 and re.fullmatch(r"(?!-v)([^%]|%[sd%])*", words[1].text)
        return bool(plain) and all(word.known for word in words)
    if name not in (*_PROGRAMS, "find", "git") or (arguments := _expanded(words[1:], folder)) is None:
        return False
    if (program := shutil.which(name)) and sight.in_project(locate(program, folder).written):
        return False
    if name == "git":
        return _git(arguments, folder, sight)
    if name == "find":
        return _find(arguments, folder, sight)
    usage = _PROGRAMS[name]
    if (parsed := _parse(arguments, usage)) is None or (files := _files(parsed, usage)) is None:
        return False
    if name in _SCRIPTS and not (parsed.operands and _SCRIPTS[name].fullmatch(parsed.operands[0])):
        return False
    # uniq writes to its second operand, and diff follows the links in a folder.
    if (name == "uniq" and len(files) > 1) or (
        name == "diff" and any(Path(folder, f).is_dir() for f in files)
    ):
        return False
    searches = name == "rg" or (name == "grep" and bool(parsed.flags & {"r", "recursive"}))
    lists = name in ("du", "tree") or "files" in parsed.flags or (name == "ls" and "R" in parsed.flags)
    if searches or lists or name == "ls":
        files = files or ["."]
    return _readable([*files, *parsed.late_values], folder, sight) and not (
        (searches or lists) and _meets_hidden(files, folder, sight, folders_only=lists)
    )


def _expanded(words: Words, folder: str) -> list[str] | None:
    """None unless it is certain what the shell makes of the words."""
    arguments: list[str] = []
    for word in words:
        if word.text.startswith("~") or not (word.known or word.is_glob):
            return None
        if word.known:
            arguments.append(word.text)
            continue
        # Before bash 5.2, `.*` also matches `..`.
        if (
            re.search(r"[\[\\]|(^|/)\.[^/]*[*?]|^/|\.\.", word.text)
            or len(re.findall(r"[*?][^/]*", word.text)) > 3
        ):
            return None
        matches = list(islice(glob.iglob(word.text, root_dir=folder), _MOST_MATCHES))  # noqa: PTH207
        if len(matches) == _MOST_MATCHES or any(match.startswith("-") for match in matches):
            return None
        arguments += [*map(_Matched, matches), _Matched(word.text)] if matches else [word.text]
    return arguments


def _parse(arguments: Iterable[str], usage: _Usage) -> _Parsed | None:
    parsed, rest = _Parsed(), iter(arguments)
    kinds, options = dict(re.findall(r"(\w)([:?]?)", usage.flags)), usage.options.split()
    for argument in rest:
        needs_value = False
        if parsed.before_dashes is not None or argument == "-" or not argument.startswith("-"):
            parsed.operands.append(argument)
        elif argument == "--":
            parsed.before_dashes = len(parsed.operands)
        elif argument.startswith("--"):
            name, equals, _ = argument[2:].partition("=")
            if name not in options and f"{name}=" not in options:
                return None
            parsed.flags.add(name)
            needs_value = not equals and name not in options
        else:
            for place, letter in enumerate(argument[1:], 2):
                if letter not in kinds:
                    return None
                parsed.flags.add(letter)
                if kinds[letter]:
                    needs_value = kinds[letter] == ":" and place == len(argument)
                    break
        if needs_value:
            if isinstance(value := next(rest, ""), _Matched):
                return None
            parsed.late_values += [value] * bool(parsed.operands)
    return parsed


def _files(parsed: _Parsed, usage: _Usage) -> list[str] | None:
    gives_pattern = parsed.flags & {"regexp", "files"} or ("e:" in usage.flags and "e" in parsed.flags)
    texts = {"files": 0, "text": len(parsed.operands), "pattern": 0 if gives_pattern else 1}[usage.operands]
    return (
        None
        if any(isinstance(text, _Matched) for text in parsed.operands[:texts])
        else parsed.operands[texts:]
    )


def _readable(names: Iterable[str], folder: str, sight: Sight) -> bool:
    return all(sight.may_read(locate(name, folder)) for name in names)


def _meets_hidden(names: Iterable[str], folder: str, sight: Sight, *, folders_only: bool) -> bool:
    """Listing a folder may show a hidden file's name, as `ls` does, but not what a hidden folder holds."""
    starts = [locate(name, folder).real for name in names]
    return sight.hides_files and may_hold(starts, sight.is_hidden, folders_only=folders_only)


def may_hold(starts: Iterable[str], test: Callable[[Location], bool], *, folders_only: bool = False) -> bool:
    """Whether anything below these folders passes the test, or there is too much to tell."""
    left = MOST_ENTRIES
    for start in starts:
        for parent, folders, files in os.walk(start):
            names = folders if folders_only else folders + files
            left -= len(names)
            if left < 0 or any(test(Location(path, path)) for path in (f"{parent}/{name}" for name in names)):
                return True
    return False


def _find(arguments: Sequence[str], folder: str, sight: Sight) -> bool:
    count = next((i for i, word in enumerate(arguments) if word.startswith(("-", "!", "("))), len(arguments))
    starts, rest = arguments[:count] or ["."], iter(arguments[count:])
    for word in rest:
        if _FIND_TESTS.fullmatch(word):
            next(rest, None)
        elif not _FIND_FLAGS.fullmatch(word):
            return False
    return _readable(starts, folder, sight) and not _meets_hidden(starts, folder, sight, folders_only=True)


def _git(arguments: list[str], folder: str, sight: Sight) -> bool:
    while arguments[:1] == ["--no-pager"] or (arguments[:1] == ["-C"] and len(arguments) > 1):
        if arguments[0] == "-C":
            if isinstance(arguments[1], _Matched):
                return False
            folder = locate(arguments.pop(1), folder).real
        arguments = arguments[1:]
    if not sight.in_project(folder):
        return False
    if arguments in (["remote"], ["remote", "-v"], ["stash", "list"]):
        return repository.inspect(folder) is not None
    action, *rest = arguments or [""]
    if action not in _GIT or (parsed := _parse(rest, _GIT[action])) is None:
        return False
    # These two make what an operand names.
    if action in ("branch", "tag") and parsed.operands and not parsed.flags & {"l", "list"}:
        return False
    # With a path outside the repository, `git diff` compares any two files.
    if (paths := _files(parsed, _GIT[action])) is None or not _readable(paths, folder, sight):
        return False
    found = repository.inspect(folder)
    return found is not None and _may_show(action, parsed, folder, found, sight)


def _may_show(action: str, parsed: _Parsed, folder: str, found: repository.Checkout, sight: Sight) -> bool:
    summary = action in ("diff", "show") and bool(parsed.flags & set(_SUMMARIES.split()))
    names_blob = action == "show" and any(not re.fullmatch(r"HEAD[~^\d]*", name) for name in parsed.operands)
    shows_content = action in ("blame", "diff", "grep", "show") and (names_blob or not summary)
    if not (shows_content or parsed.flags & _SHOWS_CONTENT):
        return True
    if not sight.in_project(found.top):
        return False
    if not sight.hides_files:
        return True
    # History may hold a hidden file. The working tree, the index and HEAD can be checked.
    revisions = parsed.operands[: parsed.before_dashes]
    present = action == "diff" and all(
        name == "HEAD" or found.has(locate(name, folder).real) for name in revisions
    )
    return present and not any(sight.is_hidden(Location(path, path)) for path in found.paths)
