"""Everything that a plugin's engine or preset may import. A name that is added here must be kept for good."""

from veil.core.engine import Binding, Brief, Capabilities, Engine, Finding, Site, Stop, Turn
from veil.core.errors import EngineError
from veil.core.events import Bound, ReasoningDelta, Said, TextDelta, Used
from veil.core.messages import (
    Image,
    JsonObject,
    Message,
    Notice,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from veil.core.tools import ToolSpec, Verdict
from veil.core.transcript import quote
from veil.core.usage import Usage
from veil.process.children import Children
from veil.settings.providers import PluginProvider
from veil_engines.child import Watchdog
from veil_engines.cli.preset import Launch, Reading
from veil_engines.statuses import classify

__all__ = [
    "Binding",
    "Bound",
    "Brief",
    "Capabilities",
    "Children",
    "Engine",
    "EngineError",
    "Finding",
    "Image",
    "JsonObject",
    "Launch",
    "Message",
    "Notice",
    "PluginProvider",
    "Reading",
    "Reasoning",
    "ReasoningDelta",
    "Said",
    "Site",
    "Stop",
    "Text",
    "TextDelta",
    "ToolCall",
    "ToolResult",
    "ToolSpec",
    "Turn",
    "Usage",
    "Used",
    "Verdict",
    "Watchdog",
    "classify",
    "quote",
]
