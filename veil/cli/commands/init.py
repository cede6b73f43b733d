"""`veil init`."""

from veil.cli.commands.trust import print_enabled, wanted
from veil.cli.options import Common, Json, grouped, new_app
from veil.cli.output import err, out, out_json
from veil.settings import starter, trust

app = new_app()


@app.command()
@grouped
def init(*, json: Json = False, common: Common) -> None:
    """Write a starter .veil folder, and trust the project. No file is overwritten."""
    config, enabled = wanted(common)
    written = starter.write(config.project, config)
    trust.grant(config.home, config.project)
    if json:
        paths = [str(path) for path in written]
        out_json({"root": str(config.project), "trusted": True, "enabled": enabled, "written": paths})
        return
    for path in written:
        out(f"Wrote {path.relative_to(config.project)}")
    out(f"{config.project} is {'set up' if written else 'set up already,'} and trusted.")
    print_enabled(enabled)
    err("Next: `veil doctor` checks your providers, and `veil chat` starts a session.", "dim")
