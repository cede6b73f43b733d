"""What several of the Claude tests need."""

import psutil

from veil.core.messages import Image

PIXEL = Image(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg==",
)


def running():
    return [child for child in psutil.Process().children(recursive=True) if child.name() == "claude"]
