"""Logging in to a server. The `mcp` package runs the flow and refreshes tokens; Veil keeps them in a file."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from urllib.parse import urlsplit

import anyio
from mcp.client import oauth

from veil.core.errors import SettingsError, UsageError, VeilError
from veil.settings import logins
from veil.settings.sections import McpServer
from veil.tools.mcp.transports import http_client

_PASTED_REDIRECT = "http://127.0.0.1:53682/{issuer_hash}/callback"


class _TokenStore:
    """Implements `OAuthStore`, on a file that the redactor can read without importing `mcp`."""

    def __init__(self, home: Path) -> None:
        self._home = home

    async def get(self, key: oauth.StoreKey, /) -> str | None:
        return await anyio.to_thread.run_sync(logins.get, self._home, str(key))

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        return await anyio.to_thread.run_sync(logins.swap, self._home, str(key), expected, value, ttl)


def can_log_in(settings: McpServer) -> bool:
    """Whether it has a `url`, and no credentials in the settings that a token would replace."""
    given = any(name.lower() == "authorization" and value for name, value in settings.headers.items())
    return bool(settings.url) and not given and "@" not in urlsplit(settings.url or "").netloc


class McpLogin:
    """One server's tokens. They belong to its `url`, so another server of the same name never gets them."""

    def __init__(self, name: str, settings: McpServer, home: Path) -> None:
        """`settings` has its variables filled in. Raises `UsageError` if it is not a server to log in to."""
        if settings.url is None or not can_log_in(settings):
            why = "its credentials are in the settings" if settings.url else "it is a command"
            raise UsageError(f"The MCP server {name} takes no login, because {why}.")
        self._name, self._url, self._settings, self._store = name, settings.url, settings, _TokenStore(home)

    async def auth(self) -> oauth.UserAuth:
        """What signs requests. It refreshes tokens, and never opens a browser."""
        issuer = self._settings.oauth.issuer
        if self._settings.oauth.client_id and not issuer and (tokens := await self._auth(None).get_tokens()):
            issuer = tokens.authorization_server.issuer
        return self._auth(issuer)

    async def state(self) -> str:
        """`authorized`, `expired` or `not_authorized`, by what is stored."""
        with self._explained():
            return (await (await self.auth()).status()).state

    async def log_in(
        self,
        challenge: oauth.Challenge | None,
        scopes: Sequence[str],
        paste: Callable[[str], Awaitable[str]] | None,
    ) -> None:
        """In this machine's browser. Or `paste` shows the address, and returns the one that it led to."""
        with self._explained():
            auth = self._auth(await self._issuer(challenge))
            if scopes:
                challenge = await self._step_up(challenge, scopes)
            if paste is None:
                await oauth.authorize_in_browser(auth, challenge)
                return
            session, redirect = token_hex(16), (await auth.get_settings()).redirect_uri or _PASTED_REDIRECT
            request = await auth.start_authorization(challenge, session_id=session, redirect_uri=redirect)
            await auth.finish_authorization(await paste(request.url), session_id=session)

    async def log_out(self) -> bool:
        """Whether the authorization server revoked the tokens too."""
        with self._explained():
            return await (await self.auth()).delete_tokens()

    async def _issuer(self, challenge: oauth.Challenge | None) -> str | None:
        """A client that was registered by hand is bound to one authorization server."""
        chosen = self._settings.oauth
        if chosen.issuer or not chosen.client_id:
            return chosen.issuer
        issuer = (await self._discover(challenge)).authorization_server.issuer
        if chosen.client_secret:  # or the server would choose who gets the secret
            raise SettingsError(
                f"The MCP server {self._name} names {issuer} as its authorization server. "
                f"If the client_secret is from there, set mcp_servers.{self._name}.oauth.issuer to that."
            )
        return issuer

    async def _step_up(self, challenge: oauth.Challenge | None, scopes: Sequence[str]) -> oauth.Challenge:
        """The refusal that a call would meet which needs these scopes besides the usual ones."""
        usual = self._settings.oauth.scopes or (await self._discover(challenge)).scopes
        params = {"error": "insufficient_scope", "scope": " ".join((*usual, *scopes))}
        return oauth.Challenge(server_url=self._url, params=(challenge.params if challenge else {}) | params)

    async def _discover(self, challenge: oauth.Challenge | None) -> oauth.Discovery:
        settings = await self._auth(self._settings.oauth.issuer).get_settings()
        step = oauth.StepContext(
            server_url=self._url, settings=settings, challenge=challenge, http_client_factory=http_client
        )
        return await oauth.OAuthSteps().discover(step)

    def _auth(self, issuer: str | None) -> oauth.UserAuth:
        url, chosen, client = self._url, self._settings.oauth, None
        if chosen.client_id and issuer:
            client = oauth.RegisteredClient(
                issuer=issuer, client_id=chosen.client_id, client_secret=chosen.client_secret
            )
        # Claude Code redirects there too, so a client that was registered for it works.
        fixed = f"http://localhost:{chosen.callback_port}/callback" if chosen.callback_port else None
        settings = oauth.ServerSettings(
            client=client,
            issuer=issuer,
            scopes=chosen.scopes,
            resource=chosen.resource,
            redirect_uri=fixed,
            allow_fixed_redirect_uri=fixed is not None,
        )
        app = oauth.OAuthApp(
            "Veil", store=self._store, server_settings={url: settings}, http_client_factory=http_client
        )
        return app.auth(url, user_id="local")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        where = f"mcp_servers.{self._name}"
        try:
            yield
        except oauth.PreRegistrationRequiredError as error:
            raise SettingsError(
                f"{error.issuer} does not let clients register. Register one there with the redirect URI "
                f"http://localhost:PORT/callback, and set client_id and callback_port in {where}.oauth."
            ) from None
        except oauth.OAuthError as error:
            cause = error.description or error.__cause__
            detail = f" ({cause})" if cause else ""
            raise VeilError(f"The login to {self._name} failed: {error}{detail}.") from None
        except ValueError as error:
            raise SettingsError(f"{where} cannot be used for a login: {error}.") from None
