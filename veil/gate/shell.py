"""What a shell command would run, read and write, as far as its text can tell."""

# ruff: noqa: SIM905

import re
import shlex
from dataclasses import dataclass, field
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from veil.gate.wrappers import Command, Word, inner_scripts, spellings

LONGEST = 200_000
"""Characters."""
MOST_NODES = 5000
DEEPEST_NODE = 100
DEEPEST = 8
"""Scripts within scripts, as with `bash -c`."""

_PLAIN = frozenset(
    """program list pipeline subshell compound_statement negated_command redirected_statement comment
    command command_name command_substitution process_substitution if_statement elif_clause else_clause
    while_statement for_statement do_group case_statement case_item file_redirect heredoc_redirect
    herestring_redirect file_descriptor heredoc_start heredoc_body heredoc_content heredoc_end word number
    string string_content raw_string ansi_c_string concatenation simple_expansion expansion variable_name
    special_variable_name brace_expression variable_assignment variable_assignments extglob_pattern regex
    declaration_command unset_command test_command unary_expression binary_expression test_operator""".split()
)
"""Anything else, such as a function or arithmetic, can change what a name means or run a variable's text."""
_SIMPLE_EXPANSION = re.compile(r"\$\{#?(\w+|[@*?#])((:?[-+?]|##?|%%?|//?)[^$`]*)?\}")
_STEERING = re.compile(r"[A-Z_][A-Z0-9_]*|\w+_proxy|npm_\w+")
"""Variables that the programs which follow may read, such as PATH."""
_HARMLESS_VARIABLES = frozenset({"CI", "LANG", "LC_ALL", "NO_COLOR", "FORCE_COLOR", "TERM", "TZ"})


@dataclass(slots=True)
class Script:
    commands: list[Command] = field(default_factory=list)
    reads: list[Word] = field(default_factory=list)
    writes: list[Word] = field(default_factory=list)
    doubt: str | None = None
    """Why it may run more than `commands`."""
    caveat: str | None = None
    """Why one of `commands` may do something other than what a rule that allows it has in mind."""
    loops: bool = False
    feeds_variable: bool = False
    """A here-document or here-string may hold the value of a variable."""
    too_big: bool = False
    size: int = 0
    """The nodes of syntax read so far."""


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse(source: str) -> Script:
    script = Script()
    _read(source, script, 0)
    if script.too_big:
        script.doubt = "it is too long or too deeply nested"
    return script


def _read(source: str, script: Script, depth: int) -> None:
    if len(source) > LONGEST or depth > DEEPEST:
        script.too_big = True
        return
    # tree-sitter-bash 0.25 splits words at these, and bash does not.
    if re.search(r"[\x00-\x08\x0b-\x1f]|\S\\\n\S|(^|\s)\\[ \t]", source):
        script.doubt = "it has a control character or an unusual backslash"
        source = source.replace("\\\n", "")
    first = len(script.commands)
    tree = _parser().parse(source.encode(errors="replace"))
    stack = [(tree.root_node, 0)]
    while stack:
        node, level = stack.pop()
        script.size += 1
        if script.size + node.named_child_count > MOST_NODES or level > DEEPEST_NODE:
            script.too_big = True
            return
        _assess(node, script)
        _visit(node, script, depth)
        if not _is_quoted_heredoc(node):
            stack.extend((child, level + 1) for child in reversed(node.named_children))
    for command in script.commands[first:]:
        if command.depth == depth:
            _look_inside(command, script)


def _look_inside(command: Command, script: Script) -> None:
    if not all(spelling[0].known for spelling in spellings(command.words)):
        script.doubt = "the name of a program is computed"
    for inner in inner_scripts(command.words):
        if inner is None:
            script.doubt = "it hands a shell a script that is computed"
        else:
            _read(inner, script, command.depth + 1)


def _is_quoted_heredoc(node: Node) -> bool:
    if node.type != "heredoc_body" or node.parent is None:
        return False
    return any(n.type == "heredoc_start" and re.search(r"['\"\\]", _text(n)) for n in node.parent.children)


def _assess(node: Node, script: Script) -> None:
    if node.has_error or _misread(node):
        script.doubt = "it is not valid shell, or not shell that Veil can parse"
    if node.type not in _PLAIN:
        script.caveat = f"it has shell syntax beyond plain commands ({node.type.replace('_', ' ')})"
    elif node.type == "expansion" and not _SIMPLE_EXPANSION.fullmatch(_text(node)):
        script.caveat = "it has an expansion that can run code"


def _visit(node: Node, script: Script, depth: int) -> None:
    match node.type:
        case "command":
            if words := _words(node):
                script.commands.append(Command(words, depth, _assignments(node)))
            elif _assignments(node):
                script.caveat = "it sets a variable"
        case "declaration_command" | "unset_command":
            script.commands.append(Command(tuple(Word(_text(child)) for child in node.children), depth))
        case "test_command":
            script.commands.append(Command(tuple(map(Word, _text(node).split())), depth))
        case "variable_assignment" | "for_statement":
            name = _text(node.named_children[0])
            prefixes_command = node.parent is not None and node.parent.type == "command"
            if not prefixes_command and _STEERING.fullmatch(name) and name not in _HARMLESS_VARIABLES:
                script.caveat = f"it sets {name}"
            script.loops |= node.type == "for_statement"
        case "while_statement":
            script.loops = True
        case "heredoc_body" | "herestring_redirect":
            script.feeds_variable |= "$" in _text(node) and not _is_quoted_heredoc(node)
        case "file_redirect":
            _redirect(node, script)


def _assignments(command: Node) -> tuple[Word, ...]:
    words = []
    for child in command.named_children:
        if child.type == "variable_assignment":
            name, *value = child.named_children
            if _text(name) not in _HARMLESS_VARIABLES:
                word = _word(value)
                words.append(Word(f"{_text(name)}={word.text}", word.known and "+=" not in _text(child)))
    return tuple(words)


def _misread(node: Node) -> bool:
    """Whether this is one of the places where tree-sitter-bash 0.25 sees less than bash would run."""
    match node.type:
        case "word":  # It joins a line that starts with a backslash to the line before.
            return re.search(r"[`\n]|[$<>]\(|\$\[", _unescaped(node)) is not None
        case "regex" | "extglob_pattern" | "string_content" | "heredoc_end":
            return re.search(r"`|\$[(\[]", _unescaped(node)) is not None
        case "simple_expansion":
            return re.fullmatch(r"\s*\$(\w+|[-@*?#$!])", _text(node)) is None
        case "expansion":  # Within double quotes, single quotes protect nothing here.
            return "'" in _text(node) and re.search(r"`|\$\(", _text(node)) is not None
        case "command_substitution":  # Nested backticks.
            return _text(node).lstrip().startswith("`") and "\\" in _text(node)
        case "heredoc_body" if not _is_quoted_heredoc(node):
            parsed = sum(_text(part).count("$(") for part in node.children if part.type != "heredoc_content")
            text = _unescaped(node)
            return "`" in text or "$[" in text or text.count("$(") != parsed
    return False


def _unescaped(node: Node) -> str:
    return re.sub(r"\\.", "", _text(node), flags=re.DOTALL)


def _redirect(node: Node, script: Script) -> None:
    operator = next((child.type for child in node.children if not child.is_named), "")
    targets = _join(node.children_by_field_name("destination"))
    if not targets or operator.endswith("-") or node.named_children[-1].type == "process_substitution":
        return
    target = targets[0]
    if operator.endswith("&") and re.fullmatch(r"\d+-?|-", target.text):
        return
    if target.text not in ("/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr"):
        (script.writes if ">" in operator else script.reads).append(target)


def _words(command: Node) -> tuple[Word, ...]:
    nodes = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    words = _join(nodes)
    # In `git >log push`, the grammar gives `push` to the redirection, and that to the whole pipeline.
    redirects = command.children_by_field_name("redirect")
    node = command
    while (parent := node.parent) and parent.type in (
        "pipeline",
        "list",
        "negated_command",
        "redirected_statement",
    ):
        if parent.type == "redirected_statement":
            redirects += parent.children_by_field_name("redirect")
        elif parent.end_byte != node.end_byte:
            break
        node = parent
    for redirect in redirects:
        redirects += redirect.children_by_field_name("redirect")
        closes = any(child.type in (">&-", "<&-") for child in redirect.children)
        words += _join(redirect.children_by_field_name("destination"))[0 if closes else 1 :]
        words += _join(redirect.children_by_field_name("argument"))
    return tuple(words)


def _join(nodes: list[Node]) -> list[Word]:
    """Nodes that touch are one word."""
    groups: list[list[Node]] = []
    for node in nodes:
        if groups and groups[-1][-1].end_byte == node.start_byte:
            groups[-1].append(node)
        else:
            groups.append([node])
    return [_word(group) for group in groups]


def _word(nodes: list[Node]) -> Word:
    text = "".join(map(_text, nodes))
    pieces = [piece for node in nodes for piece in _pieces(node)]
    values = [_value(piece) for piece in pieces]
    bare = re.sub(r"\\.", "", "".join(_text(piece) for piece in pieces if piece.type == "word"))
    if None in values or re.search(r"\{[^{]*(,|\.\.)", bare):
        return Word(text.replace('"', ""), known=False)
    is_glob = re.search(r"[*?\[]", bare) is not None and text != "["
    return Word("".join(value or "" for value in values), known=not is_glob, is_glob=is_glob)


def _pieces(node: Node) -> list[Node]:
    if node.type in ("command_name", "concatenation"):
        return [piece for child in node.children for piece in _pieces(child)]
    return [node]


def _value(node: Node) -> str | None:
    """What a piece of a word stands for, unless that is computed."""
    text = _text(node)
    if node.type == "string" and all(child.type == "string_content" for child in node.named_children):
        return re.sub(r'\\([$`"\\])|\\\n', r"\1", text[1:-1])
    if node.type == "raw_string":
        return text[1:-1]
    if node.type in ("word", "number", "==", "=~") and not node.named_children:
        try:
            return " ".join(shlex.split(text)) if "\\" in text else text
        except ValueError:
            return None
    return None


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")
