"""A conversation, as a program holds it."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Unpack

import anyio
from anyio.abc import ObjectReceiveStream

from veil.api.answering import CallbackAsker, M, as_model
from veil.api.options import Options, turn_options
from veil.core.errors import UsageError
from veil.core.events import Event, TurnEnded
from veil.core.messages import Image, Message
from veil.core.tasks import Task
from veil.runtime import session


class Stream:
    """The events of one turn, from `TurnStarted` to `TurnEnded`. Iterate over it with `async for`."""

    def __init__(self, events: ObjectReceiveStream[Event]) -> None:
        self._events = events
        self._task: Task | None = None

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._events

    @property
    def task(self) -> Task:
        """How the turn ended."""
        if self._task is None:
            raise UsageError("The turn has not ended. Read the stream to its end, or leave its block, first.")
        return self._task


class Session:
    """Made by `Runtime.session`. Its engines stay warm until that block ends."""

    def __init__(self, inner: session.Session, callbacks: CallbackAsker) -> None:
        self._inner, self._callbacks = inner, callbacks

    @property
    def id(self) -> str:
        return self._inner.id

    @property
    def messages(self) -> Sequence[Message]:
        return tuple(self._inner.messages)

    async def run(self, prompt: str, *, images: Sequence[Image] = (), **options: Unpack[Options]) -> Task:
        """Run one turn. A provider's failure or a limit is in the task's `status` and `error`.

        Raises `UsageError`, `SessionBusy` or `StoreError` if the turn cannot start.
        """
        with self._callbacks.answering() as asker:
            return await self._inner.run(prompt, turn_options(options), images=images, asker=asker)

    async def run_as(
        self, output: type[M], prompt: str, *, images: Sequence[Image] = (), **options: Unpack[Options]
    ) -> M:
        """Run one turn, and get its answer as a pydantic model. Raises `NoAnswer`."""
        options["output_schema"] = output.model_json_schema()
        return as_model(output, await self.run(prompt, images=images, **options))

    @asynccontextmanager
    async def stream(
        self, prompt: str, *, images: Sequence[Image] = (), **options: Unpack[Options]
    ) -> AsyncIterator[Stream]:
        """Run one turn and watch it. A slow reader does not hold it up; leaving early interrupts it."""
        send, receive = anyio.create_memory_object_stream[Event](math.inf)
        stream = Stream(receive)

        def hear(event: Event) -> None:
            send.send_nowait(event)
            if isinstance(event, TurnEnded):
                stream._task = event.task
                send.close()

        with send, receive, self._callbacks.answering() as asker:
            turn = self._inner.start(prompt, turn_options(options), images=images, asker=asker, listener=hear)
            try:
                await turn.started()
                yield stream
                turn.stop()
            finally:
                await turn.close()

    def steer(self, text: str) -> bool:
        """Give the running turn a user message for its next step. False if none is running."""
        return self._inner.steer(text)

    def interrupt(self) -> None:
        """End the running turn, if any. The session stays usable."""
        self._inner.interrupt()

    async def note(self, text: str) -> None:
        """Add a message that the model will read, without starting a turn."""
        await self._inner.note(text)
