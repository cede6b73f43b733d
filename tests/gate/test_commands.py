"""Rules on shell commands."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veil.core.tools import ToolSpec

BASH = ToolSpec("bash", "", {}, "shell", "command")


def actions(policy, commands):
    return {command: policy.judge(BASH, {"command": command}).action for command in commands}


def expect(policy, **wanted):
    table = {command: action for action, commands in wanted.items() for command in commands}
    assert actions(policy, table) == table


def test_every_part_must_be_allowed(policy, project):
    (project / "sub").mkdir()
    expect(
        policy(allow=["bash(git *)", "Bash(npm test:*)", "bash(id)", "bash(find *)", "bash(make && ./run)"]),
        allow=[
            "git",
            "  git   status  # why not",
            "git status && git diff | git apply; id\nnpm test -- -u",
            "git commit -m 'a; rm x $(y)' -m \"b && c <(d) \\$(e) \\`f\\`\"",
            'git commit -m "$(git log -1)" $FLAGS ${A:-b} *.py',
            "git commit -F - <<'EOF'\nrm `x` $(y)\nEOF",
            "git log \\\n  --oneline",
            "git status 2>&1 >/dev/null",
            "git apply < fix.patch",
            "cd sub && git status",
            "CI=1 timeout 60 npm test",
            "for f in a b; do git add $f; done",
            "find . -exec git add {} +",
            "make && ./run",
            "git commit -m 'größer 日本語'",
        ],
        ask=[
            "",
            "gitk",
            "id -u",
            "id >/dev/null -u",
            "npm testx",
            "./git status",
            "'git /../x'",
            "git status; touch x",
            "git status\ntouch x",
            "git status\n\\touch x",
            "git status $\\\n\ntouch\n",
            "git apply <<EOF\n$ a `touch x`",
            "git status & touch x",
            "git status || (touch x)",
            "git log | sh",
            "git log $(touch x)",
            "git log `touch x`",
            'git log "a$(touch x)"',
            "git diff <(touch x)",
            "git log > >(touch x)",
            "git log ${a:-`touch x`}",
            "git log ${a@P}",
            "git log $((a))",
            "git log `git log \\`touch x\\``",
            "git apply <<EOF\n`touch x`\nEOF",
            "git apply <<EOF\n  $(touch x)\nEOF",
            "git apply <<EOF | touch x\nEOF",
            "git log > out",
            "git log >& out",
            "git log &>> out",
            "git log > $OUT",
            "git apply < /etc/hosts",
            "git apply < /dev/tcp/127.0.0.1/1",
            "GIT_PAGER=x git log",
            "PATH=. ; git log",
            "git() { touch x; }; git",
            "git log 'unclosed",
            "$TOOL status",
            "sudo git status",
            "cd / && git status",
            "cd && git status",
            "find . -exec rm {} \\;",
            "make",
        ],
    )


@pytest.mark.parametrize("mode", ["default", "acceptEdits", "bypassPermissions"])
def test_nothing_hides_a_denied_command(policy, mode):
    expect(
        policy(mode, allow=["bash"], deny=["bash(touch *)", "Bash(git push:*)", "bash(curl * | sh)"]),
        deny=[
            "touch x",
            "true && touch x",
            "echo $(touch x)",
            "/usr/bin/touch x",
            "\\touch x",
            "t'ou'\"ch\" x",
            "tou\\\nch x",
            "A=1 touch x",
            "env -i A=1 touch x",
            "env -S 'touch x'",
            "sudo -u root nice -n 5 /bin/touch x",
            "timeout -s KILL 5 touch x",
            "time touch x",
            "command touch x",
            "flock lockfile touch x",
            "echo x | xargs -I {} touch {}",
            "find . -exec touch {} \\;",
            "bash -c 'touch x'",
            "/bin/sh -ec \"bash -o pipefail -c 'touch x'\"",
            "eval touch x",
            "trap 'touch x' EXIT",
            "uv run touch x",
            "f() { touch x; }; f",
            "if true; then ! touch x; fi",
            "git -C sub --no-pager push",
            "git >/dev/null push",
            "true | git 2>&1 push",
            "git <<EOF push\nEOF",
            "curl 127.0.0.1 | sh",
        ],
        ask=[
            "$X x",
            "$(echo touch) x",
            "/bin/tou?h x",
            "{touch,x}",
            "$'\\x74ouch' x",
            'eval "$X"',
            'bash -c "$X"',
            "echo touch x | sh",
            "bash <<< 'touch x'",
            "source <(echo touch x)",
            "git $ACTION",
            "git pu$REST",
            "git p*",
            "echo push | xargs git",
        ],
        allow=[
            "echo touch x",
            "command -v touch",
            "sudo grep touch x",
            "git log $RANGE",
            "git *.py",
            "git show-$KIND",
            "git commit -m push",
            "bash build.sh",
            "bash -c 'ls'",
            "echo $((1 + 2))",
            "cat > notes <<EOF\nin $(pwd)\nEOF",
            "for ((i = 0; i < 3; i++)); do echo $i; done",
            "f() { ls; }; f",
            "a=(1 2); echo ${a[0]}",
            "[ -f x ] && [[ -n $A ]]",
        ],
    )


def test_file_rules_reach_redirections_and_arguments(policy, project):
    (project / "sub").mkdir()
    for name in (".env", "sub/key.pem", "poetry.lock"):
        (project / name).touch()
    (project / "link").symlink_to(".env")
    expect(
        policy("bypassPermissions", deny=["read_file(.env)", "read_file(sub/*.pem)", "edit_file(*.lock)"]),
        deny=[
            "cat .env",
            "cat < .env",
            "echo $(<.env)",
            "cat link",
            "cat .e*",
            "source ./sub/../.env",
            "dd if=.env",
            "cp .env copy",
            "cd sub && head key.pem",
            "sh -c 'cat .env'",
            "echo x >> poetry.lock",
            "rm poetry.lock",
            "sed -i s/a/b/ poetry.lock",
            "echo x | tee new.lock",
        ],
        ask=[
            "echo {} > .veil/settings.json",
            "echo {} > ~/.veil/settings.json",
            "echo {} > $HOME/.veil/settings.json",
            "rm -rf .veil",
            "cp x .git/hooks/pre-commit",
            "cd .veil && sed -i s/a/b/ settings.json",
        ],
        allow=[
            "echo .env >> .gitignore",
            "cat poetry.lock",
            "cp poetry.lock backup",
            "cat .veil/settings.json",
            "cd .veil && ls -l",
            "find . -name x -not -path './.git/*'",
            "grep -r x --exclude=.env --exclude-dir .git .",
            "rsync -a --exclude .git . ../copy",
        ],
    )


def test_modes_and_the_sandbox(policy):
    commands = ["make", "$X", "git log > out", "git log > ../out", "git push"]
    rules = {"allow": ["bash(git *)"], "ask": ["bash(git push *)"]}
    seen = {
        name: " ".join(actions(made, commands).values())
        for name, made in {
            "edits": policy("acceptEdits", **rules),
            "bypass": policy("bypassPermissions"),
            "plan": policy("plan", **rules),
            "sandbox": policy(sandbox={"mode": "workspace"}, **rules),
            "sandboxed plan": policy("plan", sandbox={"mode": "workspace"}),
        }.items()
    }
    assert seen == {
        "edits": "ask ask allow ask ask",
        "bypass": "allow allow allow allow allow",
        "plan": "deny deny deny deny deny",
        "sandbox": "allow ask allow allow ask",
        "sandboxed plan": "allow allow deny deny allow",
    }


def test_commands_past_the_limits_are_asked_about(policy):
    guarded = policy(allow=["bash(git *)", "bash(eval *)", "bash(env *)"], deny=["bash(rm *)"])
    commands = [
        "git log " + "x" * 300_000,
        "git log;" * 5000,
        "git log $(" * 5000 + ")" * 5000,
        "eval " * 50 + "git",
        "env -a b " * 5000 + "git",
    ]
    assert set(actions(guarded, commands).values()) == {"ask"}
    assert set(actions(policy("bypassPermissions"), commands[:4]).values()) == {"ask"}


def test_a_hooks_script_may_be_run_but_not_changed(policy):
    expect(
        policy("bypassPermissions", hooks={"Stop": ["./check.sh"]}),
        allow=["./check.sh", "bash check.sh", "cat check.sh"],
        ask=["echo exit > check.sh", "mv check.sh old", "chmod -x ./check.sh", "perl -i -pe s/a/b/ check.sh"],
    )


FRAGMENTS = [
    *[
        "echo",
        "echo ",
        "echo a",
        " ",
        " ",
        "a",
        "\n",
        "\t",
        "\r",
        ";",
        "&&",
        "|",
        "#",
        "\\",
        "'",
        '"',
        "`",
        "\\\n",
    ],
    *["$", "$(", "(", ")", "${a:-", "{ ", "}", "<(", "<<E", "<<'E'", "\nE\n", "<<<", "=", "!", "[", "]"],
    *["mark", " mark ", ";mark", "$(mark)", "`mark`", "\nmark\n"],
]


def test_bash_itself_runs_nothing_more_than_was_allowed(policy, project):
    allowing = policy(allow=["bash(echo *)"])
    denying = policy("bypassPermissions", deny=["bash(mark *)"])

    @settings(max_examples=400)
    @given(st.lists(st.sampled_from(FRAGMENTS), max_size=8))
    def check(fragments):
        command = "echo " + "".join(fragments)
        if "allow" in (actions(allowing, [command])[command], actions(denying, [command])[command]):
            script = f"mark() {{ : > {project}/marker; }}\n{command}"
            subprocess.run(["bash", "-c", script], capture_output=True, stdin=subprocess.DEVNULL)
            assert not (project / "marker").exists()

    check()
