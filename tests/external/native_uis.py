"""A user who has Claude Code and Codex set up, with a scripted model behind each and behind an API."""

import json
import shlex
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

import pytest

from tests.external.terminal import npm_codex
from tests.support import configure, veil_json
from veil.settings import programs
from veil.testing import Call, ScriptedModel

SIZE = (150, 50)
both_codexes = pytest.mark.parametrize("codex", [programs.bundled_codex, npm_codex], ids=["wheel", "npm"])


def bash(command):
    return Call("bash", command=command)


def shell(command, **more):
    """As a model in Codex's code mode runs a command."""
    return Call("exec", input=f"text(await tools.exec_command({json.dumps({'cmd': command} | more)}))")


@contextmanager
def app_server(method, **params):
    """The result of one request to a Codex that runs for the length of the block."""
    requests = {"initialize": {"clientInfo": {"name": "test", "version": "1"}}, method: params}
    lines = [json.dumps({"id": name, "method": name, "params": given}) for name, given in requests.items()]
    with Popen([programs.bundled_codex(), "app-server"], stdin=PIPE, stdout=PIPE, text=True) as server:
        print(*lines, sep="\n", file=server.stdin, flush=True)
        yield next(line for line in map(json.loads, server.stdout) if line.get("id") == method)["result"]


class Model(ScriptedModel):
    """It plays `replies` to the conversation, and gives the UIs' side requests, for a title say, a word."""

    def __init__(self):
        super().__init__(self._next)
        self.replies, self.steps = [], []

    def _next(self, seen):
        if not seen.tools or seen.output_schema:
            return "Title"
        self.steps.append(seen)
        reply = self.replies.pop(0)
        return reply(seen) if callable(reply) else reply


class User(ExitStack):
    def __init__(self, tmux):
        super().__init__()
        self.tmux, self.home, self.project = tmux, Path.home(), Path.cwd()
        self.claude, self.codex, self.api = (self.enter_context(Model()) for _ in range(3))
        self.claude_env = {
            "ANTHROPIC_BASE_URL": self.claude.url,
            "CLAUDE_CODE_OAUTH_TOKEN": "dummy",  # which stands for a subscription
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        trusted = {str(self.project): {"hasTrustDialogAccepted": True}}
        self.write(".claude.json", {"hasCompletedOnboarding": True, "projects": trusted})
        self.set_up_codex()

    def write(self, name, content):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def set_up_codex(self, features=""):
        return self.write(
            ".codex/config.toml",
            f"""model_provider = "scripted"
            check_for_update_on_startup = false
            analytics.enabled = false
            sandbox_workspace_write.exclude_slash_tmp = true
            notice.hide_rate_limit_model_nudge = true
            model_providers.scripted = {{ name = "scripted", base_url = "{self.codex.url}/v1" }}
            projects."{self.project}".trust_level = "trusted"
            [features]
            plugins = false
            {features}""",
        )

    def chain(
        self, *names, claude=None, codex=programs.bundled_codex, countdown=0, mode="default", **settings
    ):
        providers = {
            "claude": {
                "type": "claude-cli",
                "path": str(claude or programs.bundled_claude()),
                "env": self.claude_env,
            },
            "codex": {"type": "codex-cli", "path": str(codex())},
            "api": self.api.provider(),
        }
        chosen = {name: providers[name] for name in names}
        configure(mode, providers=chosen, switch={"countdown": countdown}, **settings)

    def veil(self, *arguments):
        self.tmux.start(*arguments, size=SIZE)

    def leave(self, command="/exit"):
        self.tmux.submit(command)
        self.tmux.see("status 0\nrestored")

    def session(self):
        """The only one."""
        [session] = veil_json("sessions", "list")
        return veil_json("sessions", "show", session["session_id"])

    def hook_in_codex(self, command):
        """A PreToolUse hook that the user has trusted."""
        self.write(
            ".codex/hooks.json",
            {"hooks": {"PreToolUse": [{"hooks": [{"type": "command", "command": command}]}]}},
        )
        with app_server("hooks/list") as listed:
            [hook] = listed["data"][0]["hooks"]
        self.set_up_codex(f'[hooks.state."{hook["key"]}"]\ntrusted_hash = "{hook["currentHash"]}"')

    def settings(self):
        """Those of both CLIs, less what Codex's UI notes there about itself."""
        codex = tomllib.loads((self.home / ".codex/config.toml").read_text())
        return (self.home / ".claude/settings.json").read_bytes(), codex | {"tui": None}

    def bare(self, cli, *arguments):
        """The CLI without Veil."""
        program = programs.bundled_claude() if cli == "claude" else programs.bundled_codex()
        if cli == "codex":  # its daemon would outlive the test, and look for updates
            arguments = (*arguments, "--no-daemon")
        variables = [f"{name}={value}" for name, value in self.claude_env.items()]
        command = shlex.join(["env", *variables, str(program), *arguments])
        self.tmux.run(f'{command}; echo "status $?"; echo restored; cat', SIZE)

    def effects(self):
        return (self.project / "log").read_text().split()


def said(session, role):
    messages = (each for each in session["messages"] if each["role"] == role and not each["automatic"])
    return [part["text"] for message in messages for part in message["parts"] if part["type"] == "text"]
