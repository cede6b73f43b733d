"""Commands that run unasked, the paths that a rule's `*` does not stand for, and the rules on offer."""

import subprocess

import pytest

from tests.gate.test_commands import BASH, expect
from tests.tools.calling import write
from veil.core.tools import ToolSpec


def git(*arguments):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "protocol.file.allow=always"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.fixture
def repository(project):
    write({"a.txt": "a\n", "src/b.py": "b\n"})
    git("init")
    git("add", ".")
    git("commit", "-m", "first")


READING = [
    "ls",
    "ls -la src && pwd",
    "cat a.txt src/*.py | wc -l",
    "cd src && sed -n '1,20p' b.py",
    "grep -rn '/api/users' --include=*.py . 2>/dev/null | sort | uniq -c | head -5",
    "rg -n --color never -g '*.py' b",
    "find . -name '*.py' -not -path './.git/*'",
    "echo ---; printf '%s\\n' a; tail -n 3 < a.txt",
    "git status --short",
    "git log --oneline -5 | head",
    "git -C src --no-pager diff HEAD -- b.py",
    "git show HEAD:a.txt",
    "git branch -a",
]
ACTING = [
    "ls /",
    "ls ~",
    "cat ../outside",
    "cat link",
    "cat l*",
    "cat .*/outside",
    "cat $FILE",
    "cat <<< $TOKEN",
    "echo $TOKEN",
    "cd .. && ls",
    "cd src; for i in 1 2; do cd ..; done; ls",
    "head a.txt -n /etc/hosts",
    "./ls",
    "LD_PRELOAD=x ls",
    "ls > out",
    "ls; touch x",
    "ls $(touch x)",
    "sort -o out a.txt",
    "sort --compress-program=sh a.txt",
    "uniq a.txt out",
    "sed -n '1w out' a.txt",
    "sed -i 1p a.txt",
    "find . -delete",
    "find . -fprint out",
    "find -L .",
    "find . -exec touch {} +",
    "grep -R a .",
    "grep -f /etc/hosts a.txt",
    "grep -e a /etc/hosts",
    "rg --pre sh a",
    "diff . src",
    "jq -n env",
    "printf -v PATH x",
    "tail -f a.txt",
    "tree -o out",
    "git -c core.fsmonitor=x status",
    "git -C .. status",
    "git diff --output=out",
    "git diff --ext-diff",
    "git diff /etc/hosts a.txt",
    "git grep -O a",
    "git branch new",
    "git branch -D main",
    "git tag v1",
    "git stash",
]


def test_commands_that_only_read_run_unasked_and_in_plan_mode(policy, project, repository):
    (project / "link").symlink_to("/etc/hosts")
    expect(policy(), allow=READING, ask=ACTING)
    expect(policy("plan", allow=["bash"]), allow=READING, deny=ACTING)
    expect(policy(deny=["bash(ls *)"], ask=["bash(git *)"]), deny=["ls"], ask=["git status"])
    write({"-o": ""})
    expect(policy(), ask=["sort -*", "sort ?o a.txt"])


def test_a_program_of_the_projects_own_is_not_taken_for_the_systems(policy, project, monkeypatch):
    write({"bin/ls": ""})
    (project / "bin/ls").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}/bin", prepend=":")
    expect(policy(), ask=["ls"], allow=["pwd"])


def test_file_rules_hold(policy, repository):
    write({".env": "KEY=1", "src/private/key": ""})
    expect(
        policy(deny=["read_file(.env)"]),
        allow=["ls -a", "find .", "grep -r KEY src", "git diff", "git diff HEAD src", "git log --stat"],
        ask=[
            "grep -r KEY .",
            "grep -r KEY",
            "rg --color never KEY",
            "git log -p",
            "git show",
            "git diff HEAD~",
        ],
        deny=["cat .env", "head .e*v"],
    )
    expect(policy(deny=["read_file(private)"]), ask=["find .", "ls -R src"], allow=["ls src"])
    expect(policy(deny=["grep(a.txt)"]), ask=["grep a a.txt"])
    git("add", ".env")
    expect(policy(deny=["read_file(.env)"]), ask=["git diff --cached", "git show --stat :.env"])


def test_git_asks_where_the_repository_names_a_program(policy, project, repository):
    def asks():
        return {policy().judge(BASH, {"command": f"git {it}"}).action for it in ("status", "diff")} == {"ask"}

    for key in ("core.fsmonitor", "diff.external", "diff.x.textconv", "filter.x.clean"):
        git("config", key, "touch ran; true")
        assert asks(), key
        git("config", "--unset", key)
    write({"more": "[core]\nfsmonitor = touch ran"})
    git("config", "include.path", "../more")
    assert asks()
    git("config", "--unset", "include.path")
    git("clone", ".", "inner")
    git("add", "inner")
    assert not asks()
    git("-C", "inner", "config", "core.fsmonitor", "touch ../ran")
    assert asks()
    git("-C", "inner", "config", "--unset", "core.fsmonitor")
    write({".git/hooks/post-index-change": ""})
    assert asks()
    assert not (project / "ran").exists()


def test_a_wildcard_does_not_cover_a_path_that_may_not_be_written(policy, project):
    write({"locked/a.lock": ""})
    (project / "out").symlink_to("/var")
    rules = ["bash(pytest *)", "bash(cat *)", "bash(cp * /var/drop/*)", "write_file(//var/reports/**)"]
    expect(
        policy("acceptEdits", allow=rules, deny=["edit_file(*.lock)"]),
        allow=[
            "pytest -q tests/a.py::test_b -k /api/users --junitxml=report.xml | tail -5",
            "pytest --junitxml=/var/reports/a.xml --log-file /dev/null",
            "cat /etc/hosts",
            "cp a /var/drop/a",
        ],
        ask=[
            "pytest --basetemp=/var/data",
            "pytest --basetemp ../data",
            "pytest --basetemp=~/data",
            "pytest --basetemp=$HOME",
            "pytest --basetemp=out/data",
            "pytest --basetemp=locked",
            "pytest --junitxml=new.lock",
            "pytest --junitxml=.veil/settings.json",
            "pytest -o cache_dir=/var/data",
            "pytest --cov-report=xml:/var/data",
            "cp a /var/drop/../a",
        ],
    )


def test_a_rule_may_spell_out_a_variable(policy):
    expect(
        policy(allow=["Bash(NAME=1 uv run pyright *)", "bash(* --version)", "bash(make *)"]),
        allow=["NAME=1 uv run pyright src", "CI=1 NAME='1' uv run pyright"],
        ask=["NAME=2 uv run pyright", "NAME=1 PATH=. uv run pyright", "A=1 node --version", "A=1 make"],
    )


@pytest.mark.parametrize(
    ("command", "rule"),
    [
        ("pytest -q tests | tail", "pytest *"),
        ("uv run python -m pytest -x", "uv run python -m pytest *"),
        ("npm run build -- --watch", "npm run build *"),
        ("git commit -m 'a b'", "git commit *"),
        ("DEBUG=1 python3 app.py 8000", "DEBUG=1 python3 app.py *"),
        ("python3 -c 'print(1)'", None),
        ("uv run bash", None),
        ("docker run image", None),
        ("sudo make install", None),
        ("rm -r 'old files'", None),
        ("A='b c' make", None),
        ("pytest --basetemp=/var/data", None),
    ],
)
def test_the_rule_on_offer_allows_the_command(policy, command, rule):
    ruling = policy().judge(BASH, {"command": command})
    assert ruling.savable and len(ruling.grants) == 1
    assert ruling.grants[0] == f"bash({rule})" if rule else "*" not in ruling.grants[0]
    expect(policy(allow=ruling.grants), allow=[command])


def test_a_command_with_a_star_is_not_saved_as_a_wildcard(policy):
    assert not policy().judge(BASH, {"command": "rm *.pyc"}).savable


def test_typing_into_a_process_is_judged_and_watching_it_is_not(policy):
    def action(made, text):
        return made.judge(ToolSpec("process", "", {}, "shell", "input"), {"input": text}).action

    texts = ("", "print(1)\n", "rm -r a\n")
    modes = ("default", "bypassPermissions", "plan")
    assert [[action(policy(mode, deny=["bash(rm *)"]), text) for text in texts] for mode in modes] == [
        ["allow", "ask", "deny"],
        ["allow", "allow", "deny"],
        ["allow", "deny", "deny"],
    ]


def test_plan_mode_makes_no_worktree(policy):
    spawn = ToolSpec("task_spawn", "", {}, "internal")
    assert [policy("plan").judge(spawn, {"worktree": it}).action for it in (True, False)] == ["deny", "allow"]
