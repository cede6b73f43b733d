"""The stored status of a task: running while its turn is conducted, then whatever became of it."""

import anyio
from sqlalchemy import Connection

from veil.core.errors import StoreError
from veil.core.events import TurnStarted
from veil.core.tasks import Failure, Status
from veil.runtime.conversation.ledger import Write
from veil.runtime.host import Doorbell
from veil.runtime.turns.conduct import Opening, Outcome, conduct
from veil.runtime.turns.turn import TurnState
from veil.store import tasks


class Stopper:
    """Ends a turn, and remembers why. Called before the turn has begun, it ends it at its first pause."""

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.status: Status = "interrupted"

    def __call__(self, status: Status) -> None:
        self.status = status
        self.scope.cancel()


async def take_turn(turn: TurnState, opening: Opening, stop: Stopper, first: Write) -> None:
    """Needs the lease. `first` is done in the transaction that marks the task as running."""
    was = turn.task.status
    turn.change(status="running", output=None, error=None, pending=None)
    running = turn.task

    def begin(connection: Connection) -> None:
        first(connection)
        tasks.claim(connection, running, was, turn.order)

    await turn.ledger.commit(also=begin)
    turn.host.doorbells[running.session_id] = Doorbell(running.task_id, stop, turn.steering.ring)
    outcome = None
    try:
        turn.ledger.publish(TurnStarted(running))
        with stop.scope:
            outcome = await conduct(turn, opening)
    finally:
        turn.steering.open = False
        del turn.host.doorbells[running.session_id]
        await _end(turn, outcome or Outcome(stop.status))


async def _end(turn: TurnState, outcome: Outcome) -> None:
    turn.change(status=outcome.status, output=outcome.output, error=outcome.error, pending=outcome.pending)
    try:
        await turn.steering.deliver()  # what the user typed is kept, though no model got to see it
        await turn.save()
    except StoreError as error:
        turn.change(status="failed", error=Failure("store", str(error)))
    if turn.task.error is not None and turn.task.error.kind == "store":
        await turn.engines.stop_all()  # their sessions may hold what the store does not
