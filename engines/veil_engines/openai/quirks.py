"""The ways in which servers disagree about a request's form, and the complaints that reveal them.

No list of servers could stay right behind gateways and proxies, so each is learnt from a refusal. A wrong
guess costs one more refused request, and each quirk is tried at most once.
"""

import re
from typing import Literal

Quirk = Literal[
    "pad_reasoning",  # every assistant message needs a `reasoning_content`
    "no_reasoning",  # none may have one, not even the server's own
    "pad_signatures",  # every step's first call needs a thought signature
    "plain_ids",  # call ids are nine letters and digits
    "no_user_after_tool",
    "no_stream_options",
    "no_response_format",
]

_COMPLAINTS: dict[Quirk, str] = {
    "pad_reasoning": r"reasoning_content",
    "no_reasoning": r"reasoning_content|reasoning_details|\breasoning\b",
    "pad_signatures": r"thought_signature",
    "plain_ids": r"(call|tool_use|tool_calls\W\d+)\W{0,2}_?ids?\b",
    "no_user_after_tool": r"role\W+user\W+after role\W+tool",
    "no_stream_options": r"stream_options|include_usage",
    "no_response_format": r"response_format|json_schema|grammar",
}


def remedies(complaint: str) -> list[Quirk]:
    """The quirks that a refusal hints at, in the order to try them."""
    return [quirk for quirk, words in _COMPLAINTS.items() if re.search(words, complaint, re.IGNORECASE)]
