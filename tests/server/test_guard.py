"""Who gets in, and what bad input gets."""

import json
import re

import pytest

from tests.server.running import TOKEN, served
from tests.support import configure
from veil.server.guard import MAX_BODY, MAX_DEPTH
from veil.server.markdown import MAX_MARKDOWN, tree


async def test_every_operation_wants_the_token_the_right_host_and_no_foreign_origin():
    async with served() as api:
        good, own = api.headers.pop("authorization"), f"127.0.0.1:{api.base_url.port}"
        paths = (await api.get("/openapi.json")).json()["paths"]
        for path, methods in (paths | {"/v1/markdown": ["post"], "/v1/none": ["get"]}).items():
            for method in methods:
                assert (await api.request(method, re.sub(r"\{\w+\}", "abcd", path))).status_code == 401

        for wrong in ("Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, "Bearer é".encode()):
            assert (await api.get("/v1/sessions", headers={"authorization": wrong})).status_code == 401
        assert (await api.get(f"/v1/sessions?token={TOKEN}")).status_code == 401

        api.headers["authorization"] = good
        for headers, status in [
            ({"host": "localhost:9000", "origin": "http://localhost:9000"}, 200),
            ({"origin": f"http://{own}"}, 200),
            ({"host": "site.example"}, 403),
            ({"host": "localhost.site.example"}, 403),
            ({"origin": "http://site.example"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"origin": "null"}, 403),
        ]:
            for path in ("/", "/v1/sessions"):
                response = await api.get(path, headers=headers)
                assert response.status_code == status, headers
                assert "default-src 'none'" in response.headers["content-security-policy"]
                assert "access-control-allow-origin" not in response.headers

        for path in ("/static/..%2Fguard.py", "/static/none.js", "/static/%00.js"):
            assert (await api.get(path)).status_code == 404
        assert (await api.get("/static/main.js")).headers["content-type"].startswith("text/javascript")


async def test_bad_bodies_are_refused_in_words_and_store_nothing(chain):
    async def chunks():
        for _ in range(17):
            yield b" " * (1 << 20)

    def nested(depth):
        return '{"prompt": "x", "junk": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    chain([])
    async with served() as api:
        for content, status, words in [
            (b" " * (MAX_BODY + 1), 413, "16 MiB"),
            (chunks(), 413, "16 MiB"),
            (nested(MAX_DEPTH + 1), 400, "nested"),
            (nested(100_000), 400, "nested"),
            (nested(MAX_DEPTH), 422, "junk: Extra inputs"),
            (b"", 422, "body: Field required"),
            (b"[]", 422, "body:"),
            (b"{'prompt': 'x'}", 400, "not valid JSON"),
            (b'{"prompt": "\xe9"}', 400, "UTF-8"),
            (b'{"prompt": "\\ud800"}', 400, "Unicode"),
            (b'{"prompt": "x", "max_usd": NaN}', 400, "not valid JSON"),
            (b'{"prompt": "x", "max_usd": 1e999}', 400, "not valid JSON"),
            (b'{"prompt": "x", "max_steps": "3"}', 422, "max_steps:"),
            (b'{"prompt": "x", "max_steps": 0}', 422, "max_steps:"),
            (b'{"prompt": "x", "images": ["?"]}', 400, "base64"),
            (b'{"prompt": "x", "images": ["aGk="]}', 400, "not a PNG"),
            (b'{"prompt": "x", "output_schema": {"type": 1}}', 400, "schema"),
            (b'{"prompt": "x", "agent": "../none"}', 404, "agent"),
            (b'{"prompt": "x", "provider": "none"}', 404, "provider"),
        ]:
            response = await api.post("/v1/tasks", content=content)
            assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), (
                words
            )
        assert await api.refusal("POST", "/batches", {"prompts": ["x", " "]}) == (400, "usage")
        assert await api.refusal("GET", "/sessions?limit=0") == (422, "invalid")
        assert (await api.put("/v1/sessions/abcd")).headers["allow"] == "GET, PATCH, DELETE"
        assert await api.ok("GET", "/sessions") == await api.ok("GET", "/batches") == []

        session = await api.new_session()
        for encoding in ("utf-8-sig", "utf-16"):  # as PowerShell saves it, and labelled as `curl -d` does
            body = json.dumps({"title": f"é {encoding}"}, ensure_ascii=False).encode(encoding)
            headers = {"content-type": "application/x-www-form-urlencoded"}
            assert (await api.patch(f"/v1{session}", content=body, headers=headers)).json()["title"][0] == "é"


async def test_a_mistake_in_the_settings_is_explained_and_history_stays_readable():
    configure(providers={"a": {"type": "openai", "model": "m", "api_key": "${UNSET_KEY}"}})
    async with served() as api:
        session = await api.new_session()
        response = await api.post(f"/v1{session}/messages", json={"prompt": "Go"})
        assert response.status_code == 409 and "UNSET_KEY" in response.json()["error"]["message"]
        assert len(await api.ok("GET", "/sessions")) == 1


@pytest.mark.parametrize(
    ("text", "inside"),
    [
        ("<img src=x onerror=y>", ["<img src=x onerror=y>"]),
        ("![a](https://site.example/b.png)", ["!", ["a", {"href": "https://site.example/b.png"}, "a"]]),
        ("[a](javascript:b)", ["[a](javascript:b)"]),
        ("[a](/v1/tasks)", [["span", {"title": "/v1/tasks"}, "a"]]),
        ("**a** `<b>`", [["strong", {}, "a"], " ", ["code", {}, "<b>"]]),
    ],
)
def test_markdown_holds_no_markup_image_or_active_link(text, inside):
    assert tree(text) == [["p", {}, *inside]]


def test_markdown_of_any_size_and_depth_keeps_its_text():
    for deep in ("*" * 3000 + "core" + "*" * 3000, "> " * 100 + "core", "- " * 100 + "core"):
        assert "core" in json.dumps(tree(deep))
    assert tree("#" * (MAX_MARKDOWN + 1)) == [["pre", {}, "#" * (MAX_MARKDOWN + 1)]]
    assert ["span", {"class": "keyword"}, "def"] in tree("```python\ndef f(): ...\n```")[0][2]
