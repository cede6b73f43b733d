"""`veil usage`."""

from typing import Annotated

import typer

from veil.cli import describe
from veil.cli.options import Common, Json, grouped, new_app, positive
from veil.cli.output import out, out_json, out_table
from veil.cli.running import run
from veil.core.usage import Usage
from veil.core.wording import count

app = new_app()


@app.command()
@grouped
def usage(
    *,
    days: Annotated[
        int, typer.Option(metavar="N", callback=positive, help="How far back, today included.")
    ] = 30,
    json: Json = False,
    common: Common,
) -> None:
    """Report tokens and cost by day, agent and provider."""
    rows = run(common, lambda runtime: runtime.usage(days))
    if json:
        out_json(rows)
        return
    out_table(
        ("day", "agent", "provider", "billing", ">steps", ">tokens in", ">cached", ">tokens out", ">cost"),
        (
            (
                row.day,
                row.agent,
                row.provider,
                "metered" if row.metered else "subscription",
                *(
                    f"{number:,}"
                    for number in (
                        row.steps,
                        row.usage.input_tokens,
                        row.usage.cached_tokens,
                        row.usage.output_tokens,
                    )
                ),
                describe.dollars(row.usage.cost_usd, row.usage.estimated),
            )
            for row in rows
        ),
        empty=f"Nothing was used in the last {count(days, 'day')}.",
    )
    for metered, label in ((True, "Metered"), (False, "Subscriptions, at API prices")):
        if share := [row.usage for row in rows if row.metered is metered]:
            unpriced = any(part.cost_usd is None for part in share)
            note = ", not counting what has no known price" if unpriced else ""
            total = sum(share, Usage())
            out(f"{label}: {describe.spent(total)}{note if total.cost_usd is not None else ''}", "bold")
    if any(row.usage.estimated for row in rows):
        out("~ is an estimate, by the price of a similar model. For the real one, set `prices`.", "dim")
