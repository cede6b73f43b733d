"""One step of the loop: a request in the form that this server takes, and a reply that can be trusted."""

from collections.abc import Sequence
from dataclasses import replace

import anyio

from veil.core.engine import Brief, Stop, Turn
from veil.core.errors import EngineError
from veil.core.events import EngineEvent, Said, Used
from veil.core.messages import Message, Notice, user_message
from veil.settings.providers import OpenAIProvider
from veil_engines import prices
from veil_engines.openai.chat_completions import ChatEncoder
from veil_engines.openai.connection import ApiConnection
from veil_engines.openai.discovery import ServerWindow, TruncationWatch, find_window
from veil_engines.openai.failures import RequestRefused
from veil_engines.openai.repairs import RepairTrials, RequestForm
from veil_engines.openai.reply import StreamedReply
from veil_engines.openai.request import RequestEncoder
from veil_engines.openai.responses import ResponsesEncoder, prefers_responses
from veil_engines.openai.tool_calls import is_call_in_text

_LONG_HISTORY = 4000
"""In tokens. No refusal of less is put down to its size."""
_UNPARSED_CALL = (
    "the model wrote a tool call as text, so nothing ran. The server does not parse this model's calls: "
    "switch its tool parser on (--jinja for llama-server, --enable-auto-tool-choice for vLLM), "
    "or choose a model that is trained to call tools."
)


class ModelClient:
    """Asks one provider's models for one session."""

    def __init__(self, name: str, provider: OpenAIProvider, connection: ApiConnection) -> None:
        self._name, self._provider, self._connection = name, provider, connection
        self._default_api = "responses" if prefers_responses(provider) else "chat"
        self._form = RequestForm()
        self._encoder: RequestEncoder | None = None
        self._watch = TruncationWatch()
        self._warned: set[str] = set()

    async def context_window(self, model: str | None) -> int | None:
        await prices.load(self._provider)
        return self._window(model, await self._server_window(model))

    async def prepare(self, turn: Turn) -> None:
        """Take up the form that earlier turns found, in whichever process they ran."""
        await prices.load(self._provider)
        self._form = RequestForm.stored_in(turn.history())

    async def step(self, turn: Turn) -> tuple[Said, Used, Stop]:
        """Emits the deltas, and leaves it to the caller to store the reply. Raises `EngineError`."""
        brief, history = turn.brief, turn.history()
        model = brief.model or self._provider.model
        server = await self._server_window(model)
        await self._warn(turn, server.warning())
        self._watch.before(brief, history, server)
        try:
            encoder, body = await self._encode(self._form, brief, history)
            reply = await self._connection.stream(encoder.route, body, encoder.reply(), turn.emit)
        except RequestRefused as refusal:
            reply = await self._mend(turn, RepairTrials(self._form, refusal, encoder, body), server)
        used = self._used(reply, model, server)
        try:
            await self._warn(turn, self._watch.after(reply.usage.input_tokens, server))
        except EngineError:
            await turn.emit(replace(used, steps=0))
            raise
        said = reply.said(brief.tools)
        if not brief.output_schema and is_call_in_text(said, brief.tools):
            await turn.emit(Notice("warning", f"{self._name}: {_UNPARSED_CALL}"))
        return self._form.store_in(said), used, reply.stop

    async def _mend(self, turn: Turn, trials: RepairTrials, server: ServerWindow) -> StreamedReply:
        """Send the request again with one repair after another, and keep what is accepted."""
        while form := trials.next_form():
            encoder, body = await self._encode(form, turn.brief, turn.history())
            if not trials.is_new(encoder, body):
                continue
            try:
                reply = await self._connection.stream(encoder.route, body, encoder.reply(), turn.emit)
            except RequestRefused as refusal:
                trials.refused(refusal)
                continue
            self._form = form
            await turn.emit(Notice("warning", f"{self._name} {trials.report()}"))
            return reply
        error = trials.failure()
        if trials.may_be_size and await self._takes_less(turn, trials.kept, server):
            raise EngineError("overflow", f"{error} It takes the same request with a short history.")
        raise error

    async def _takes_less(self, turn: Turn, form: RequestForm, server: ServerWindow) -> bool:
        """The last trial. A summary costs more than this question, and loses detail."""
        model = turn.brief.model or self._provider.model
        if self._watch.history_tokens < max(_LONG_HISTORY, (self._window(model, server) or 0) // 4):
            return False
        encoder, body = await self._encode(form, turn.brief, [user_message("Reply with the word OK.")])
        try:
            reply = await self._connection.stream(encoder.route, body, encoder.reply(), _ignore)
        except EngineError:
            return False
        await turn.emit(replace(self._used(reply, model, server), steps=0))
        return True

    async def _encode(
        self, form: RequestForm, brief: Brief, history: Sequence[Message]
    ) -> tuple[RequestEncoder, bytes]:
        encoder = self._encoder
        if encoder is None or (encoder.form, encoder.brief) != (form, brief):
            api = self._provider.api or form.api or self._default_api
            kind = ResponsesEncoder if api == "responses" else ChatEncoder
            encoder = self._encoder = kind(self._provider, brief, form)
        if "small_images" in form.quirks:
            return encoder, await anyio.to_thread.run_sync(encoder.body, history)
        return encoder, encoder.body(history)

    async def _server_window(self, model: str | None) -> ServerWindow:
        if self._connection.is_hosted and prices.context_window(model, self._provider):
            return ServerWindow()
        return await find_window(self._connection, model, load=True)

    def _window(self, model: str | None, server: ServerWindow) -> int | None:
        return prices.context_window(model, self._provider) or server.tokens

    def _used(self, reply: StreamedReply, asked: str | None, server: ServerWindow) -> Used:
        # A router may answer with another model than was asked for, and bills that one.
        usage = prices.priced(reply.usage, reply.model or asked, self._provider)
        if usage.cost_usd is None:
            usage = prices.priced(reply.usage, asked, self._provider)
        return Used(usage, model=asked or reply.model, context_window=self._window(asked, server))

    async def _warn(self, turn: Turn, text: str | None) -> None:
        if text and text not in self._warned:
            self._warned.add(text)
            await turn.emit(Notice("warning", f"{self._name}: {text}"))


async def _ignore(event: EngineEvent) -> None:
    pass
