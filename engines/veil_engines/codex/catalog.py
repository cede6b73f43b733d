"""Codex's model catalog, changed so that its tools and prompts are those that a model has under Veil."""

import re
from typing import Any

from veil.core.messages import JsonObject
from veil_engines.codex.items import SHELL

PATCH = "apply_patch"

_FALLBACK_WINDOW = 272_000
"""What Codex assumes of a model that is not in its catalog."""

_PLAIN: JsonObject = {
    "tool_mode": None,
    "multi_agent_version": None,
    "experimental_supported_tools": [],
    "supports_search_tool": False,
}
"""Takes away the tools that no setting removes, such as code mode."""

_ABSENT_CHAPTER = re.compile(r"^# (?:Using skills|Apps|Plugins)\b.*?(?=^# |\Z)", re.MULTILINE | re.DOTALL)
_ABSENT_TOOLS = (r"\bfunctions\.\w", r"_async\b", r"`exec_command` sessions", r"`JSON\.stringify")
_SENTENCE_END = re.compile(r"(?<=[.!?]) (?=[A-Z`])")


class ModelCatalog:
    def __init__(self, listed: Any, tools: frozenset[str]) -> None:
        """`tools` says which of `apply_patch` and `exec_command` the models get.

        Raises `LookupError` or `TypeError` if `listed` is no catalog.
        """
        absent = re.compile("|".join((*_ABSENT_TOOLS, *({PATCH, SHELL} - tools))))
        changes = _PLAIN | ({} if PATCH in tools else {"apply_patch_tool_type": None})
        self._models = {model["slug"]: _corrected(model | changes, absent) for model in listed["models"]}

    @property
    def plain(self) -> JsonObject:
        """What `model_catalog_json` should hold."""
        return {"models": list(self._models.values())}

    def find(self, model: str) -> JsonObject | None:
        """As Codex does it: by the longest prefix, and without a gateway's `vendor/`."""
        names = model, model.partition("/")[2]
        slugs = [slug for slug in self._models if any(name.startswith(slug) for name in names)]
        return self._models[max(slugs, key=len)] if slugs else None

    def usable_window(self, model: str, configured: int | None) -> int:
        entry = self.find(model) or {"max_context_window": _FALLBACK_WINDOW}
        window = configured or entry.get("context_window") or _FALLBACK_WINDOW
        window = min(window, entry.get("max_context_window") or window)
        return int(window * entry.get("effective_context_window_percent", 95) // 100)


def _corrected(model: JsonObject, absent: re.Pattern[str]) -> JsonObject:
    if prompt := model.get("base_instructions"):
        model["base_instructions"] = _true_prompt(prompt, absent)
    messages = model.get("model_messages") or {}
    if template := messages.get("instructions_template"):
        corrected = model["base_instructions"] if template == prompt else _true_prompt(template, absent)
        model["model_messages"] = messages | {"instructions_template": corrected}
    return model


def _true_prompt(prompt: str, absent: re.Pattern[str]) -> str:
    """Without the sentences on tools that are absent, and without the paragraphs that begin with one."""
    lines = []
    for line in _ABSENT_CHAPTER.sub("", prompt).splitlines():
        if absent.search(line):
            sentences = _SENTENCE_END.split(line)
            if absent.search(sentences[0]):
                continue
            line = " ".join(sentence for sentence in sentences if not absent.search(sentence))
        lines.append(line)
    return "\n".join(lines)
