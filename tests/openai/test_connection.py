"""What goes over the wire besides the conversation, and `check`."""

import socket

import anyio
import pytest
from anyio.abc import SocketAttribute

from veil.core.engine import Site
from veil.core.errors import EngineError
from veil.core.messages import Text
from veil.settings.providers import OpenAIProvider
from veil.testing import Fail, Raw, chunk, script
from veil_engines.openai.chat_completions import ChatReply
from veil_engines.openai.connection import MAX_EVENT, ApiConnection
from veil_engines.openai.engine import OpenAIEngine

BODY = b'{"stream": true, "messages": [{"role": "user", "content": "hi"}]}'


async def ask(settings, body=BODY):
    async def ignore(event):
        pass

    connection = ApiConnection(OpenAIProvider(**settings))
    try:
        return await connection.stream("chat/completions", body, ChatReply(), ignore)
    finally:
        await connection.close()


async def failure_of(settings):
    with pytest.raises(EngineError) as caught:
        await ask(settings)
    return caught.value


@pytest.fixture
def closed_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}/v1"


@pytest.mark.parametrize(("key", "sent"), [(None, None), ("mine\n", "Bearer mine")])
async def test_no_ambient_variable_pays_or_redirects(model, monkeypatch, closed_url, key, sent):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer ambient\nX-Key: ambient")
    monkeypatch.setenv("OPENAI_BASE_URL", closed_url)
    monkeypatch.setenv("HTTP_PROXY", closed_url)
    model.reply = script("ok")
    await ask(model.provider(api_key=key, headers={"x-title": "Mine"}))
    headers = model.requests[0].headers
    assert (headers.get("authorization"), headers["x-title"]) == (sent, "Mine")
    assert "ambient" not in str(headers)


async def test_a_working_proxy_is_used_beside_a_socks_one_that_does_not_apply(model, monkeypatch):
    asked = []

    async def proxy(stream):
        async with stream:
            asked.append((await stream.receive()).split()[:2])
            await stream.send(b"HTTP/1.1 403 Seen\r\n\r\n")

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        port = listener.extra(SocketAttribute.local_port)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{port}")
        async with anyio.create_task_group() as group:
            group.start_soon(listener.serve, proxy)
            assert "403 Seen" in str(await failure_of({"base_url": "https://api.veil.invalid/v1"}))
            group.cancel_scope.cancel()
    assert asked == [[b"CONNECT", b"api.veil.invalid:443"]]


async def test_a_header_of_the_settings_replaces_the_key(model):
    model.reply = script("ok")
    await ask(model.provider(headers={"authorization": "Basic abc"}))
    assert model.requests[0].headers["authorization"] == "Basic abc"


@pytest.mark.parametrize("ending", ["/v1/", "/v1/chat/completions", "/v1?api-version=1", "/v1 "])
async def test_base_url_as_people_paste_it(model, ending):
    model.reply = script("ok")
    assert (await ask(model.provider(base_url=model.url + ending))).finished


@pytest.mark.parametrize("url", ["http://127.0.0.1:port", "http://127.0.0.1:99999"])
async def test_a_base_url_that_is_no_address(url):
    error = await failure_of({"base_url": url})
    assert error.kind == "unavailable"
    assert "base_url must be" in str(error)


async def test_no_server(closed_url):
    error = await failure_of({"base_url": closed_url.replace("//", "//me:secret@")})
    assert error.kind == "unavailable"
    assert closed_url in str(error)


async def test_a_key_appears_in_no_message(model):
    model.reply = script(Fail(401, message="Incorrect key: sk-secret-1"))
    odd = [{"headers": {"X-Key": key}} for key in ("sk-secret\n1", "“secret”")]
    errors = [await failure_of(model.provider(**more)) for more in ({"api_key": "sk-secret-1"}, *odd)]
    assert [error.kind for error in errors] == ["auth"] * 3
    assert "secret" not in str(errors)


async def test_a_redirect_is_not_followed(model):
    model.reply = script(Fail(307, headers={"Location": f"{model.url}/v1/chat/completions"}), "ok")
    assert (await failure_of(model.provider())).kind == "unavailable"
    assert len(model.requests) == 1


async def test_http_200_with_no_stream(model):
    model.reply = script(Fail(200, "insufficient_quota"), Fail(200, headers={"Content-Type": "text/html"}))
    assert (await failure_of(model.provider())).kind == "quota"
    assert "web page" in str(await failure_of(model.provider()))
    whole = await ask(model.provider(), BODY.replace(b"true", b"false"))
    assert whole.said().parts == (Text("ok"),)


async def test_silence_before_the_headers(model):
    model.reply = script(Fail.silence())
    assert (await failure_of(model.provider(idle_timeout=0.1))).kind == "silent"


async def test_a_finished_reply_survives_a_connection_that_stays_open(model):
    model.reply = script(Raw([chunk({"content": "ok"}, "stop"), "data: [DONE]\n\n", Fail.stall()]))
    assert (await ask(model.provider())).finished


async def test_an_endless_line_is_refused(model):
    model.reply = script(Raw(["data: ", *["x" * 2**20] * (MAX_EVENT // 2**20 + 1), Fail.stall()]))
    assert "limit" in str(await failure_of(model.provider()))


async def test_check_spends_no_tokens(model, children, project, closed_url):
    async def check(**overrides):
        async with OpenAIEngine(
            OpenAIProvider(**model.provider(**overrides)), Site("p", project, children)
        ) as engine:
            return [(f.topic, f.level, f.text) for f in await engine.check() if f.level != "ok"]

    assert await check() == []
    assert await check(model="scriptde") == [
        ("model", "warning", "The server does not list scriptde. It has scripted.")
    ]
    assert [finding[:2] for finding in await check(base_url=model.url)] == [("server", "warning")]
    assert [finding[:2] for finding in await check(base_url=closed_url)] == [("server", "error")]
    assert model.requests == []
