"""`veil mcp list`, `login` and `logout`, against the `mcp` package's authorization server on loopback."""

import re
import socket
import stat
import sys
import time
from pathlib import Path
from secrets import token_hex

import httpx2
import pytest
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import Context, MCPServer
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken

from tests.support import configure
from tests.tools.test_mcp import SMALL, serving
from veil.cli.main import execute
from veil.testing import Call, ScriptedModel, script

UNUSED = {"a": {"type": "openai", "base_url": "http://127.0.0.1:1", "model": "none"}}


class Accounts:
    """What the SDK's authorization server keeps. Its user agrees at once, and a refresh token works once."""

    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.issued, self.refuses = [], False

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code = token_hex(16)
        self.codes[code] = AuthorizationCode(
            code=code,
            client_id=client.client_id,
            expires_at=time.time() + 600,
            **params.model_dump(exclude={"state"}),
        )
        answer = {"error": "access_denied"} if self.refuses else {"code": code}
        return construct_redirect_uri(str(params.redirect_uri), state=params.state, **answer)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def load_refresh_token(self, client, token):
        return self.refresh.pop(token, None)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, client, grant, scopes=None):
        access, refresh = token_hex(16), token_hex(16)
        facts = {"client_id": client.client_id, "scopes": grant.scopes, "resource": grant.resource}
        self.access[access] = AccessToken(token=access, **facts)
        self.refresh[refresh] = RefreshToken(token=refresh, **facts)
        self.issued += [access, refresh]
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    exchange_refresh_token = exchange_authorization_code

    async def revoke_token(self, token):
        self.access.clear()
        self.refresh.clear()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@pytest.fixture
def tracker(request):
    accounts, port = Accounts(), free_port()
    auth = AuthSettings(
        issuer_url=f"http://127.0.0.1:{port}",
        resource_server_url=f"http://127.0.0.1:{port}/mcp",
        validate_token_resource=True,
        required_scopes=["read"],
        client_registration_options=ClientRegistrationOptions(enabled=getattr(request, "param", True)),
        revocation_options=RevocationOptions(enabled=True),
    )
    server = MCPServer("tracker", auth_server_provider=accounts, auth=auth)

    @server.tool()
    def whoami(context: Context) -> str:
        accounts.access.clear()  # so that the next request needs a refresh
        return context.request_context.request.headers["authorization"]

    with serving(server.streamable_http_app(), port) as accounts.url:
        yield accounts


@pytest.fixture(autouse=True)
def browser(monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda url: httpx2.get(url, follow_redirects=True))


def test_logging_in_refreshing_and_logging_out(cli, tracker, home):
    servers, file = {"tracker": {"url": tracker.url}, "local": SMALL}, home / ".veil/logins/mcp.json"
    replies = script(
        Call("mcp__tracker__whoami"),
        Call("mcp__tracker__whoami"),
        Call("read_file", {"path": str(file)}),
        Call("bash", {"command": f"{sys.executable} -S show.py"}),
        "Done.",
    )
    Path("show.py").write_text(f"print(open({str(file)!r}).read())")
    with ScriptedModel(replies) as model:
        configure(providers={"a": model.provider()}, mcp_servers=servers)
        listed = cli("mcp", "list", "--json")
        assert [(each["state"], each["login"]) for each in listed.json] == [
            ("failed", "not_authorized"),
            ("connected", None),
        ]
        assert "Run `veil mcp login tracker`" in listed.err and not file.exists()

        assert cli("mcp", "login", "tracker").out == "Logged in to tracker. It has 1 tool.\n"
        assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
        assert re.search(r"tracker +connected +1 +0 +authorized", cli("mcp", "list").out)

        events = cli("task", "Go", "--stream-json").out
        assert events.count("Bearer [redacted]") >= 2 and "holds a login" in events
        assert len(tracker.issued) >= 4 and len(tracker.clients) == 1
        seen = (
            repr(model.requests) + events + repr([path.read_bytes() for path in home.glob(".veil/veil.db*")])
        )
        assert [token for token in tracker.issued if token in seen] == []

    assert cli("mcp", "logout", "tracker").out == "Logged out of tracker.\n"
    assert not tracker.refresh and not any(token in file.read_text() for token in tracker.issued)
    assert "not logged in" in cli("mcp", "logout", "tracker").out
    assert "it is a command" in cli("mcp", "login", "local", status=2).err
    assert "Did you mean" in cli("mcp", "login", "traker", status=2).err


def test_a_refusal_a_pasted_address_and_a_login_that_has_ended(cli, tracker, capsys, monkeypatch, home):
    configure(providers=UNUSED, mcp_servers={"tracker": {"url": tracker.url}})
    tracker.refuses = True
    assert "The login to tracker failed" in cli("mcp", "login", "tracker", status=1).err
    tracker.refuses = False
    assert "No address" in cli("mcp", "login", "tracker", "--no-browser", status=2).err
    assert "failed" in cli("mcp", "login", "tracker", "--no-browser", stdin=b"what?\n", status=1).err

    class Pasting:
        def readline(self):
            shown = re.search(r"http://\S+", capsys.readouterr().err)[0]
            return f" {httpx2.get(shown).headers['location']}\r\n"

    (home / ".veil/logins/mcp.json").write_text("damaged")
    monkeypatch.setattr("sys.stdin", Pasting())
    assert execute(["mcp", "login", "tracker", "--no-browser", "--scope", "write"]) == 0
    assert [sorted(token.scopes) for token in tracker.access.values()] == [["read", "write"]]

    tracker.access.clear()
    tracker.refresh.clear()
    capsys.readouterr()
    (server,) = cli("mcp", "list", "--json").json
    assert server["login"] == "expired" and "veil mcp login tracker" in server["error"]


@pytest.mark.parametrize("tracker", [False], indirect=True)
def test_a_client_that_was_registered_by_hand(cli, tracker):
    def log_in(status=0, **oauth):
        configure(providers=UNUSED, mcp_servers={"tracker": {"url": tracker.url, "oauth": oauth}})
        return cli("mcp", "login", "tracker", status=status)

    port = free_port()
    for name, secret in (("public", None), ("private", "dummy-secret")):
        tracker.clients[name] = OAuthClientInformationFull(
            client_id=name,
            client_secret=secret,
            scope="read",
            redirect_uris=[f"http://localhost:{port}/callback"],
            token_endpoint_auth_method="client_secret_post" if secret else "none",
        )
    assert "set client_id and callback_port" in log_in(2).err
    private = {"client_id": "private", "client_secret": "dummy-secret", "callback_port": port}
    assert "set mcp_servers.tracker.oauth.issuer" in log_in(2, **private).err
    for oauth in (
        private | {"issuer": tracker.url.removesuffix("/mcp")},
        {"client_id": "public", "callback_port": port},
    ):
        log_in(**oauth)
        tracker.access.clear()
        assert cli("mcp", "list", "--json").json[0]["state"] == "connected"
        assert [token.client_id for token in tracker.access.values()] == [oauth["client_id"]]
