"""One refusal never ends a session: the request is mended by trial, and the user is told how."""

import base64
import io
from dataclasses import replace

import pytest
from PIL import Image as pillow

from veil.app import open_runtime
from veil.core.messages import Image, Message, Text
from veil.core.sessions import SessionInfo
from veil.core.tools import Output
from veil.testing import Call, Fail, Think, script
from veil.tools.function import Arguments, FunctionTool
from veil_engines.openai.repairs import MAX_TRIALS

LIST = Call("list_dir")
LOOK = Call("read_file", path="a.png")
UNHEARD_OF = Fail(400, message="Computer says no.")


def png(width=8, height=8):
    file = io.BytesIO()
    pillow.new("RGB", (width, height), "red").save(file, "PNG")
    return file.getvalue()


def tool(name, **properties):
    """As an MCP server would offer it."""

    async def act(arguments: Arguments, context) -> Output:
        """Do it."""
        return Output("done")

    made = FunctionTool(act, Arguments, "unknown")
    made.spec = replace(made.spec, name=name, parameters={"type": "object", "properties": properties})
    return made


def unless(refuses, *replies, refusal=UNHEARD_OF):
    following = script(*replies)
    return lambda seen: refusal if refuses(seen) else following(seen)


async def test_a_tall_image_is_scaled_and_the_session_goes_on(serve, run, project):
    (project / "a.png").write_bytes(png(200, 9000))
    model = serve(LOOK, "Red.", "Hello.", vendor="anthropic")
    task, _ = await run()
    assert (await run(after=task))[0].output == "Hello."
    assert len(model.requests[-1].images) == 1


async def test_a_tall_image_that_an_earlier_release_stored_is_scaled_on_refusal(serve, project):
    model = serve("Red.", vendor="anthropic")
    stored = Message("user", (Text("Look."), Image("image/png", base64.b64encode(png(200, 9000)).decode())))
    async with open_runtime() as runtime:
        info = await runtime.sessions.add(SessionInfo(session_id="", cwd=str(project)), [stored])
        async with runtime.session(info.session_id) as session:
            assert (await session.run("Well?")).output == "Red."
    assert [len(seen.images) for seen in model.requests] == [1, 1]


@pytest.mark.parametrize(("vendor", "api"), [("deepseek", "chat"), (None, "chat"), (None, "responses")])
async def test_a_text_only_server_goes_on_without_the_image(serve, run, notices, project, vendor, api):
    (project / "a.png").write_bytes(png())
    model = serve(vendor=vendor, api=api)
    model.reply = unless(lambda seen: seen.images, LOOK, "I cannot see it.", "Hello.")
    task, _ = await run()
    asked = len(model.requests)
    task, messages = await run(after=task)
    assert (task.output, len(model.requests)) == ("Hello.", asked + 1)
    assert "An image is left out" in model.requests[-1]
    (notice,) = notices
    assert notice.startswith("a refused a request, so Veil now leaves out the images so far. It said:")
    assert any(result.images for message in messages for result in message.results)


async def test_roles_alternate_after_a_turn_that_got_no_answer(serve, run):
    model = serve(Fail(503), "Both.", vendor="mistral")
    task, _ = await run("One.")
    assert (await run("Two.", after=task))[0].output == "Both."
    assert model.requests[-1].texts("user") == ["One.\n\nTwo."]


async def test_an_array_with_no_items_is_filled_in(serve, run, notices):
    model = serve("Done.", vendor="openai", api="responses")
    task, _ = await run(tools=[tool("tag", tags={"type": "array"})])
    assert task.output == "Done." and "tag" in model.requests[-1].tools
    assert "fills in what tools' schemas leave open" in notices[0]


async def test_only_the_tool_whose_schema_is_refused_is_left_out(model, run, notices):
    refusal = Fail(400, message="Invalid schema for function 'odd': 'not' is not permitted.")
    model.reply = unless(lambda seen: "odd" in seen.tools, "Done.", refusal=refusal)
    task, _ = await run(tools=[tool("odd", x={"not": {}}), tool("even", x={"const": 1})])
    assert task.output == "Done." and "even" in model.requests[-1].tools
    assert "leaves out the tool odd." in notices[0]


async def test_thinking_that_is_bound_to_other_tools_is_dropped_once(serve, run):
    model = serve([Think("Old."), "One."], [Think("New."), LIST], "Two.", vendor="anthropic")
    task, _ = await run()
    task, _ = await run(after=task, tools=[tool("added")])
    assert (task.output, len(model.requests)) == ("Two.", 4)
    assert model.requests[-1].texts("reasoning") == ["New."]


async def test_two_faults_behind_one_wording(model, run, project):
    (project / "a.png").write_bytes(png())
    model.reply = unless(lambda seen: seen.images or "Hm." in seen, [Think("Hm."), LOOK], "Done.")
    assert (await run())[0].output == "Done."


async def test_trials_are_bounded_and_a_failed_one_is_not_kept(model, run, project):
    (project / "a.png").write_bytes(png(1900))
    words = (f"No, for reason {letter}." for letter in "abcdefghijklmnopqrstuvwxyz")
    model.reply = lambda seen: Fail(400, message=next(words)) if seen.results else [Think("Hm."), LOOK]
    task, _ = await run(tools=[tool("tag", tags={"type": "array"})])
    assert task.error.kind == "rejected" and "reason a" in task.error.message
    assert 3 < len(model.requests) <= 2 + MAX_TRIALS
    model.reply = script("Done.")
    await run(after=task)
    assert model.requests[-1].images and "Hm." in model.requests[-1]


async def test_moderation_is_not_worked_around(model, run, project):
    (project / "a.png").write_bytes(png())
    model.reply = script(LOOK, Fail(400, "content_policy_violation", "This image is not allowed."))
    assert ((await run())[0].error.kind, len(model.requests)) == ("rejected", 2)


@pytest.mark.parametrize(
    "refusal", [UNHEARD_OF, Fail(400, message="Over the maximum allowed input length.")], ids=["odd", "known"]
)
async def test_a_refusal_for_size_leads_to_a_summary_whatever_its_words(model, run, refusal):
    def reply(seen):
        if not seen.tools:
            return "A summary."
        return refusal if "long " * 100 in seen else "Done."

    model.reply = script("long " * 5000)
    task, _ = await run()
    model.reply = reply
    assert (await run(after=task))[0].output == "Done."
    assert "A summary." in model.requests[-1]
