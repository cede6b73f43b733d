"""What Codex's models are told under Veil is true, and is told once."""

import json
import os
import re
import subprocess

import pytest

from veil.testing import Call, script
from veil_engines.codex import binary
from veil_engines.codex.catalog import ModelCatalog

ABSENT = re.compile(
    r"write_stdin|update_plan|request_user_input|spawn_agent|view_image|tool_search"
    r"|functions\.\w|# Using skills"
)


def test_no_prompt_in_the_catalog_names_a_tool_that_is_absent():
    program = binary.find(os.environ.get("PYTEST_CODEX"))
    listed = subprocess.run([program, "debug", "models", "--bundled"], capture_output=True, check=True).stdout
    assert ABSENT.search(json.loads(listed)["models"][0]["base_instructions"])
    for tools in {"apply_patch", "exec_command"}, set():
        for entry in ModelCatalog(json.loads(listed), frozenset(tools)).plain["models"]:
            for prompt in entry["base_instructions"], entry["model_messages"]["instructions_template"]:
                assert ABSENT.findall(prompt) == [], entry["slug"]
                assert tools or not re.search("apply_patch|exec_command", prompt), entry["slug"]
                assert len(prompt) > 1000


@pytest.mark.parametrize("name", [None, "not-in-the-catalog"])
async def test_the_captured_prompt_has_the_users_texts_once_and_only_real_tools(
    model, chat, project, codex_home, name
):
    (codex_home / "AGENTS.md").write_text("The user's rule\n")
    (project / "AGENTS.md").write_text("The project's rule\n")
    (codex_home / "skills/own").mkdir(parents=True)
    (codex_home / "skills/own/SKILL.md").write_text("---\nname: own\ndescription: A skill's use\n---\nGo.")
    model.reply = script(["Looking.", Call("bash", command="echo seen")], "Done.")
    async with chat(provider={"model": name}) as session:
        assert (await session.run("Use $own")).output == "Done."
    seen = model.requests[-1]
    for text in "The user's rule", "The project's rule", "A skill's use":
        assert json.dumps(seen.body).count(text) == 1, text
    assert ABSENT.findall(seen.system) == []
    offered = {offer.name for offer in seen.offers.values()}
    assert set(re.findall("apply_patch|exec_command", seen.system)) <= offered
    assert ("apply_patch" in offered) == (name is None)
    assert seen.results[0].strip() == "seen"
