"""The Codex engine on npm's release, which is newer than the wheel's. `.ci/install-programs` installs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = Path(sys.prefix, "node/node_modules/@openai")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "tests",
    [
        "tests/contract/test_engines.py",
        "tests/runtime/test_handover.py",
        "tests/codex/test_steps.py",
        "tests/runtime/test_refusals.py",
    ],
)
def test_the_same_tests_pass(tests, tmp_path):
    codex = next(PACKAGES.glob("codex-*/vendor/*/bin/codex"), None)
    assert codex, __doc__
    argv = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", f"--basetemp={tmp_path / 'inner'}"]
    env = os.environ | {"PYTEST_CODEX": str(codex)}
    done = subprocess.run([*argv, "-kcodex", tests], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
