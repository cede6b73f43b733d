"""A scripted model on loopback, for testing agents offline on every engine.

```python
def reply(seen):
    return "It is empty." if seen.results else Call("bash", command="ls")

with ScriptedModel(reply) as model:
    settings = {"providers": {"test": model.provider("claude-cli")}}
```
"""

from veil.testing.actions import Call, End, Fail, Pause, Plan, Raw, Reply, Say, Think
from veil.testing.chat_completions import chunk
from veil.testing.seen import Item, Seen, script
from veil.testing.server import ENGINES, ScriptedModel

__all__ = [
    "ENGINES",
    "Call",
    "End",
    "Fail",
    "Item",
    "Pause",
    "Plan",
    "Raw",
    "Reply",
    "Say",
    "ScriptedModel",
    "Seen",
    "Think",
    "chunk",
    "script",
]
