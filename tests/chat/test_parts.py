"""The history file, @files and the status line."""

import subprocess
import sys

from veil.cli.chat.history import KEPT_BYTES, LONGEST_ENTRY, PrivateHistory
from veil.cli.chat.mentions import Files, pictures
from veil.cli.chat.status import Status
from veil.core.usage import Usage


def test_the_history_stays_bounded_and_survives_damage(tmp_path):
    path = tmp_path / "history"
    path.write_bytes((b'"' + b"x" * 999 + b'"\n') * 2100 + b'\xff\n[[[\n"cut\n"last"\n')
    history = PrivateHistory(path)
    history.add("[paste]", "y" * (LONGEST_ENTRY + 1))
    history.add("new\nlines", "new\nlines")
    history.save(str)
    assert list(PrivateHistory(path).load_history_strings())[:3] == ["new\nlines", "last", "x" * 999]
    assert path.stat().st_size < KEPT_BYTES + 100 and path.stat().st_mode & 0o777 == 0o600

    unusable = PrivateHistory(tmp_path)
    unusable.save(str)
    assert list(unusable.load_history_strings()) == []


def test_files_are_found_by_folder_and_by_name(project):
    for name in "src/deep/parser.py", "build/parser.o", ".git/parser", "parse.md", "par\x1bse":
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).touch()
    (project / ".gitignore").write_text("\ufeffbuild/\r\n")
    files = Files(project)
    assert files.matching("") == ["build/", "parse.md", "src/"]
    assert files.matching("par") == ["parse.md", "src/deep/parser.py"]
    assert files.matching("src/") == ["src/deep/"]
    assert files.matching("~nobody/\0/x") == []


def test_only_mentions_of_images_attach(project, home):
    text = 'me@x.png @notes.txt (@a.PNG), @"b c.jpg" @~/d.gif. @a.PNG'
    assert pictures(text, project) == [project / "a.PNG", project / "b c.jpg", home / "d.gif"]


def test_a_narrow_status_line_keeps_what_matters_most():
    status = Status("coder", "codex", "gpt-6", "high", "plan", 500, True, 1000, Usage(input_tokens=500))
    lines = {width: " · ".join(text for text, _ in status.fields(width)) for width in (80, 40, 3)}
    assert lines == {
        80: "coder · codex · gpt-6 · high · plan mode · context 500 (50%) · cost unknown",
        40: "codex · plan mode · context 50%",
        3: "codex",
    }


def test_the_first_prompt_waits_for_no_heavy_import():
    code = "import sys, veil.cli.chat.start, veil.cli.chat.terminal; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"rich", "sqlalchemy", "openai", "veil.runtime", "veil.settings.models"} & set(loaded.split())
