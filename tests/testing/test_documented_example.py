"""The first example of docs/testing.md runs as it is printed."""

import re
from pathlib import Path


def test_the_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert Path("notes.txt").exists()
