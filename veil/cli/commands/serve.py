"""`veil serve`."""

from typing import TYPE_CHECKING, Annotated

import typer

from veil.cli.options import Common, Json, grouped, new_app
from veil.cli.output import err, out, out_json
from veil.cli.running import importing, run

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

app = new_app()


@app.command()
@grouped
def serve(
    *,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8345,
    json: Json = False,
    common: Common,
) -> None:
    """Serve the web page and the HTTP API on 127.0.0.1, and work the queues and schedules.

    Every request needs `Authorization: Bearer $VEIL_TOKEN`. If that is not set, a token is made and printed.
    """
    with importing():
        import anyio

        from veil.server.listening import given_token, listen, new_token, serving

    given = given_token()
    token = given or new_token()

    def announce(url: str) -> None:
        if json:
            out_json({"url": url, "token": None if given else token}, indent=None)
        elif given:
            out(f"Open {url}/ and enter the token in $VEIL_TOKEN.")
        else:
            out(f"Open {url}/#token={token}\nToken: {token}")
        err(f"The API is described at {url}/docs. Ctrl-C stops the server.", "dim")

    async def work(runtime: "Runtime") -> None:
        async with runtime.queue.serving(), serving(runtime, listener, token):
            announce("http://{}:{}".format(*listener.getsockname()))
            await anyio.sleep_forever()

    with listen(port) as listener:
        run(common, work)
