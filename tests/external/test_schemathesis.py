"""Requests made from the OpenAPI document get the answers that it describes, and never a server error.

For a longer run: PYTEST_SCHEMATHESIS="--phases coverage,fuzzing --max-examples 25".
"""

import os
import sys
from pathlib import Path

import anyio

from tests.server.running import TOKEN, served

# A well-formed request may still be refused, for a prompt of spaces or a message number that does not exist.
SETTINGS = """
hooks = "hooks.py"

[checks.positive_data_acceptance]
expected-statuses = ["2xx", "400", "404", "409"]

[[operations]]
include-path-regex = "/events$"
enabled = false

[[operations]]
exclude-method = "DELETE"
parameters = {{ "path.session_id" = "{session_id}" }}

[parameters]
"path.task_id" = "{task_id}"
"path.batch_id" = "{batch_id}"
"""

# A generated text must not run as a shell command.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(case.body.get("verify"), str) and case.body["verify"]:
        case.body["verify"] = "true"
"""


async def test_generated_requests(chain, project, caplog):
    chain(lambda seen: "Done.", mode="plan", permissions={"deny": ["bash", "web_fetch", "web_search"]})
    async with served(queue=True) as api:
        task = await api.say(await api.new_session(), "Go")
        batch = await api.ok("POST", "/batches", {"prompts": ["One"]})
        (project / "schemathesis.toml").write_text(SETTINGS.format(**batch | task))
        (project / "hooks.py").write_text(HOOKS)
        done = await anyio.run_process(
            [
                *(Path(sys.executable).with_name("schemathesis"), "run", f"{api.base_url}/openapi.json"),
                *("--header", f"Authorization: Bearer {TOKEN}", "--seed", "1", "--no-color"),
                *os.environ.get("PYTEST_SCHEMATHESIS", "--phases fuzzing --max-examples 10").split(),
            ],
            check=False,
        )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
