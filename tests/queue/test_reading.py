"""Batch files, as people and spreadsheets save them."""

from pathlib import Path

import pytest

from veil.core.errors import UsageError
from veil.runtime.batch import reading
from veil.runtime.batch.reading import BatchFile

FIXES = ["Fix a.py: é, now", "Fix b.py: {path}"]


def read(name, content, template=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return BatchFile(Path(name), template)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'path,why\na.py,"é, now"\nb.py,{path}\n'),
        ("a.CSV", "\ufeff Path ;WHY;;\r\n;;;\r\na.py;é, now;;\r\n\r\nb.py ;{path};;\r\n;;;"),
        ("a.csv", 'sep=;\nFiles to fix\n\n"path";"why"\n"a.py";"é, now"\n"path";"why"\n"b.py";"{path}"'),
        ("a.csv", 'why, id, path\r"é, now", 1, a.py\r{path}, 2, b.py\r'),
        ("a.txt", "path\twhy\na.py\té, now\nb.py\t{path}\n".encode("utf-16")),
        ("a.jsonl", '\ufeff{"Path": "a.py", "why ": "é, now"}\r\n\r\n{"why": "{path}", "path": "b.py"}'),
        ("a.json", '[\r\n {"path": "a.py",\r\n "why": "é, now"} ,{"path": "b.py", "why": "{path}"}\r\n]'),
        ("a", '{"path": "a.py", "why": "\\u00e9, now"}\n{"path": "b.py", "why": "{path}"}\n'),
    ],
)
def test_every_form_gives_the_same_prompts(name, content):
    assert [item.prompt for item in read(name, content, "Fix {PATH}: { why }")] == FIXES


@pytest.mark.parametrize(
    ("name", "content", "template", "prompts"),
    [
        ("a.txt", "one, two\n\n  three; {x} \n", None, ["one, two", "three; {x}"]),
        (
            "a.txt",
            "a.py\nb.py\n",
            'Fix {path} ${HOME} {"a": 1}',
            ['Fix a.py ${HOME} {"a": 1}', 'Fix b.py ${HOME} {"a": 1}'],
        ),
        ("a.csv", 'Prompt\none, two; three\n"four\nfive"\n', None, ["one, two; three", "four\nfive"]),
        ("a.jsonl", '"one"\n{"prompt": "two", "id": 2}\n', None, ["one", "two"]),
        ("a.jsonl", '{"v": 3.10, "w": [true], "x": null}', "{v} {w} {x}.", ["3.10 [true] ."]),
        ("a.csv", "n,note\n007,\n", '{{n}} {"n": {n}} {note}{}', ['{007} {"n": 007} {}']),
    ],
)
def test_prompts(name, content, template, prompts):
    assert [item.prompt for item in read(name, content, template)] == prompts


def test_the_input_keeps_its_own_names_and_a_likely_typo_is_pointed_out():
    file = read("a.csv", " Path ,Why\na.py,slow\n", "Fix {path} since {whi}")
    assert [(item.prompt, item.input) for item in file] == [
        ("Fix a.py since {whi}", {"Path": "a.py", "Why": "slow"})
    ]
    assert file.warnings == ["{whi} is no column of a.csv, so it stays as it is. Did you mean {why}?"]


@pytest.mark.parametrize(
    ("name", "content", "template", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', None, "line 3: is not JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"text": "b"}\n', None, "line 2: has no 'prompt'"),
        ("a.jsonl", '{"prompt": "a", "n": NaN}', None, "line 1: is not JSON"),
        ("a.jsonl", '{"prompt": "a", "n": 1e999}', None, "line 1: is not JSON"),
        ("a.json", '\n[\n"a",\n\n 2]', None, "line 5: is neither an object"),
        ("a.json", '["a"]\n["b"]', None, "line 2: is not JSON"),
        ("a.jsonl", "[" * 100_000, None, "line 1: is nested"),
        ("a.jsonl", '{"a":' * 65 + "1" + "}" * 65, None, "line 1: is nested"),
        ("a.csv", 'a,b\n"x\ny",1\n1,2,3\n', "{a}", "line 4: has 3 cells"),
        ("a.csv", 'a,b\n1,2\n"3,4\n5,6\n', "{a}", "line 3: is not CSV"),
        ("a.csv", "a,b\n1,2\n,2\n", "{a}", "line 3: has nothing in 'a'"),
        ("a.csv", "a,A\n1,2\n", "{a}", "line 2: has two columns"),
        ("a.csv", "a;b\n1;2\n", "{c}", "any of these: {a}, {b}"),
        ("a.csv", "a,b\n1,2\n", None, "has no column `prompt`"),
        ("a.csv", "```\nprompt\na\n```\n", None, "line 4: is a Markdown fence"),
        ("a.txt", '[\n  "a"\n  "b"\n]', None, "line 3: is not JSON"),
        ("a.csv", "prompt\n", None, "has no items"),
        ("a.csv", "", None, "has no items"),
        ("a.txt", "a\n", "no braces", "names none of its columns"),
        ("a.txt", "one\ncafé\n".encode("cp1252"), None, "line 2: is not UTF-8"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x06\x00", None, "is a workbook"),
        ("a.txt", "a\n" + "b" * 1_000_001, None, "line 2: is longer than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named_by_its_line(name, content, template, message):
    with pytest.raises(UsageError) as raised:
        read(name, content, template)
    assert str(raised.value).startswith(name)
    assert message in str(raised.value)


def test_a_row_of_totals_is_pointed_out():
    assert "line 3: looks like a total" in read("a.csv", "path,n\na.py,1\nTotal,1\n", "{path}").warnings[0]


def test_too_many_items_are_refused():
    with pytest.raises(UsageError, match="line 100001: a batch has at most"):
        read("a.txt", "a\n" * (reading.MAX_ITEMS + 1))
