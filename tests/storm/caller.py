"""A program that runs its arguments as the tasks of a session, and cancels its call at each SIGUSR1."""

import asyncio
import itertools
import json
import signal
import sys

import anyio

import veil

_MOST_FAILURES = 100


def say(type, **more):
    print(json.dumps({"type": type, **more}), flush=True)


class Caller:
    def __init__(self):
        self._ways = itertools.cycle(["task.cancel", "asyncio.timeout", "task.cancel twice", "cancel scope"])
        self._under_way = None

    def cancel(self):
        if self._under_way is None:
            return say("cancelling", how=None)
        (task, timeout, scope), self._under_way = self._under_way, None
        match how := next(self._ways):
            case "asyncio.timeout":
                timeout.reschedule(0)
            case "cancel scope":
                scope.cancel()
            case _:
                task.cancel()
                if "twice" in how:
                    asyncio.get_running_loop().call_later(0.002, task.cancel)
        return say("cancelling", how=how)

    async def call(self, work):
        """Whether it has completed."""

        async def run():
            async with asyncio.timeout(None) as timeout:
                with anyio.CancelScope() as scope:
                    self._under_way = asyncio.current_task(), timeout, scope
                    try:
                        return await work
                    finally:
                        self._under_way = None

        (outcome,) = await asyncio.gather(run(), return_exceptions=True)
        if isinstance(outcome, Exception) and not isinstance(outcome, TimeoutError):
            raise outcome
        return getattr(outcome, "status", None) == "completed"


async def main(prompts):
    caller = Caller()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, caller.cancel)
    async with veil.open_runtime() as runtime, runtime.session() as session:
        for prompt in prompts:
            task_id = None
            for _ in range(_MOST_FAILURES):
                completed = await caller.call(runtime.resume(task_id) if task_id else session.run(prompt))
                stored = list(await runtime.messages(session.id))
                if task_id is None and list(session.messages) != stored:
                    say("violation", text="memory: the session's messages are not the stored ones")
                if completed:
                    break
                task_id = next((message.task_id for message in stored if message.text == prompt), None)
                if task_id and (await runtime.task(task_id)).status == "running":
                    say("violation", text="turn left running: the call has returned before its turn ended")
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
