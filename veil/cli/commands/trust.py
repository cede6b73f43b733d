"""`veil trust`."""

from typing import Annotated

import typer

from veil.cli.options import Common, Json, grouped, new_app
from veil.cli.output import out, out_json
from veil.cli.running import working_folder
from veil.core.errors import SettingsError
from veil.core.wording import one_line
from veil.settings import trust as records
from veil.settings.loading import Configuration, load
from veil.settings.places import find_home, find_root, project_of

app = new_app()


@app.command()
@grouped
def trust(
    *,
    revoke: Annotated[bool, typer.Option("--revoke", help="Stop trusting it.")] = False,
    json: Json = False,
    common: Common,
) -> None:
    """Let this project's own settings apply in full.

    They can then start programs, widen permissions and choose where your keys are sent, also after
    they have been changed. Read .veil/, .claude/, .codex/ and .mcp.json first.
    """
    enabled: tuple[str, ...] = ()
    if revoke:  # with no settings read, since broken ones must not stand in the way
        home = find_home()
        root = project_of(find_root(working_folder().resolve(), home))
        was = records.is_trusted(home, root)
        records.revoke(home, root)
        line = f"{root} is no longer trusted." if was else f"{root} was not trusted."
    else:
        config, enabled = wanted(common)
        root = config.project
        line = f"{root} is trusted {'already' if records.covers_inherited(config.home, root) else 'now'}."
        records.grant(config.home, root)
    if json:
        out_json({"root": str(root), "trusted": not revoke, "enabled": enabled})
    else:
        out(line)
        print_enabled(enabled)


def wanted(common: Common) -> tuple[Configuration, tuple[str, ...]]:
    """The settings as they are with trust, and what of them is withheld without it."""
    config = load(working_folder(), settings_file=common.settings, trust=True)
    try:
        return config, load(config.cwd, settings_file=common.settings).withheld
    except SettingsError:  # the user's own routes name a provider of the project's
        return config, ("everything in .veil/",)


def print_enabled(enabled: tuple[str, ...]) -> None:
    if enabled:
        out("These apply from now on (`veil trust --revoke` undoes that):")
        out("\n".join(f"  {one_line(item, 300)}" for item in enabled))
