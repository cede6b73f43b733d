"""The same files under bare Claude Code and under Veil: what a command becomes, and what a rule stops."""

import re
import shutil

from tests.inherited.planting import bare_claude, document, plant
from veil.app import open_runtime
from veil.testing import Call, ScriptedModel, script

RULES = {
    "allow": ["Bash(touch ok*)", "Bash(mkdir -p:*)", "Bash(NAME=1 touch *)", "Edit(/open/**)"],
    "deny": ["Bash(touch ok-not*)", "Bash(mkdir * --verbose*)", "Edit(*.lock)"],
    "ask": ["Bash(touch ok-ask)"],
}
COMMANDS = [
    *("touch ok1", "touch ok2 && mkdir -p ok3", "NAME=1 touch ok4", "timeout 5 touch ok5"),
    *("touch no1", "touch ok-no2; touch no3", "touch ok-not", "A=1 touch ok-not2", "touch ok-ask"),
    *("mkdir -p no4 --verbose", "touch ok-no5$(touch no6)"),
]
FILES = ["open/a.txt", "open/deep/b.txt", "open/c.lock", "other/open/d.txt"]


async def test_rules(chain, project):
    def made():
        found = sorted(
            str(path.relative_to(project)) for path in project.rglob("*") if ".claude" not in path.parts
        )
        for path in project.iterdir():
            if path.name != ".claude":
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        return found

    plant({".claude/settings.local.json": {"permissions": RULES}})
    calls = [Call("bash", command=command) for command in COMMANDS]
    calls += [Call("write_file", path=str(project / name), content="x") for name in FILES]
    with ScriptedModel(script(*calls, "Done.")) as model:
        bare_claude(model, "Go.")
    theirs = made()
    chain([*calls, "Done."], mode="default", inherit=["claude"])
    async with open_runtime(trust=True) as runtime, runtime.session() as session:
        await session.run("Go.")
    assert made() == theirs
    assert theirs == ["ok1", "ok2", "ok3", "ok4", "ok5", "open", "open/a.txt", "open/deep", "open/deep/b.txt"]


async def test_a_command(chain, project):
    body = (
        r"<< $ARGUMENTS $0 $1 $ARGUMENTS[1] $who.x $whom $7 $0x $1.50 ${0} $ARGUMENTSX \$0 \\$0 \$ARGUMENTS "
        "!`echo $1` a!`pwd` ${CLAUDE_SKILL_DIR} >> @note.md"
    )
    plant({"note.md": "ATTACHED", ".claude/skills/say/SKILL.md": document(body, arguments="[who]")})
    with ScriptedModel(script("Done.")) as theirs:
        bare_claude(theirs, "/say one 'two words'")
    (ours,) = chain(["Done."])
    async with open_runtime() as runtime, runtime.session() as session:
        await session.run("/say one 'two words'")
    filled = [
        re.findall("<<.*>>", "\n".join(item.text for item in model.requests[-1].items))
        for model in (theirs, ours)
    ]
    assert filled[0] == filled[1] != []
    assert "ATTACHED" in theirs.requests[-1] and "ATTACHED" in ours.requests[-1]
