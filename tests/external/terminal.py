"""A real terminal: tmux."""

import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import VEIL, wait_for

PACKAGES = Path(sys.prefix, "node/node_modules/@openai")


class Tmux:
    """A server of its own, which has the test's empty environment."""

    def __init__(self, socket):
        self.socket = socket

    def __call__(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self.socket, *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def start(self, *arguments, size=(80, 20)):
        """`veil` with these arguments. Then its status, and `restored` if the terminal's modes are."""
        check = '[ "$before" = "$(stty -g)" ] && echo restored'
        script = f'before=$(stty -g); {shlex.join([*VEIL, *arguments])}; echo "status $?"; {check}; cat'
        self.run(script, size)

    def run(self, script, size):
        if self("list-sessions"):
            self("respawn-pane", "-k", script, ";", "clear-history")
        else:
            self("new-session", "-d", "-x", str(size[0]), "-y", str(size[1]), script)

    @property
    def text(self):
        return self("capture-pane", "-p", "-J", "-S", "-")

    def until(self, condition, what="the condition"):
        def met():
            time.sleep(0.1)
            assert "Traceback" not in self.text
            return condition()

        try:
            return wait_for(met)
        except AssertionError:
            pytest.fail(f"Never saw {what}. The terminal has:\n{self.text.strip()}", pytrace=False)

    def see(self, text):
        self.until(lambda: text in self.text, repr(text))

    def send(self, line, expecting):
        self("send-keys", "-l", line + "\r")
        self.see(expecting)

    def submit(self, line):
        """As a paste, since both CLIs take an Enter that follows quick keys for part of one."""
        self("set-buffer", line, ";", "paste-buffer", "-p")
        self.see(line)

        def taken():
            """The line is empty if the UI made a line break of the key."""
            here = self.cursor_line().strip()
            return line not in here and (here or "restored" in self.text)

        self.press("Enter", taken)

    def approve(self, text):
        self.see(text)
        self.press("y", lambda: "Yes, proceed" not in self.text)

    def press(self, key, taken):
        """Again and again, since a UI drops keys while it starts, and just after it has drawn a dialog."""
        for _ in range(20):
            time.sleep(0.3)
            self("send-keys", key)
            with suppress(AssertionError):
                return wait_for(lambda: time.sleep(0.1) or taken(), 3)
        pytest.fail(f"{key} was never taken. The terminal has:\n{self.text.strip()}")

    def cursor_line(self):
        row = self("display-message", "-p", "#{cursor_y}").strip()
        return self("capture-pane", "-p", "-S", row, "-E", row)

    def modes(self):
        device = self("display-message", "-p", "#{pane_tty}").strip()
        return subprocess.run(["stty", "-a", "-F", device], capture_output=True, text=True).stdout.split()

    def processes(self):
        return psutil.Process(int(self("display-message", "-p", "#{pane_pid}"))).children(recursive=True)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def npm_codex():
    """The newer of the two tested versions. `.ci/install-programs` installs it."""
    [path] = PACKAGES.glob("codex-*/vendor/*/bin/codex")
    return path
