"""The project that `veil demo` repairs, and the lines of its scripted model."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from veil.testing import Call, Fail, Pause, Seen, script
from veil.testing.actions import Action, Reply

PROMPT = "The cart's tests fail. Fix the bugs."
TEST = f"{shlex.quote(Path(sys.executable).name)} -m unittest"

FILES = {
    "cart.py": '''\
def total(items, discount=0):
    """Cents to pay for (price, quantity) pairs, less a discount in percent."""
    subtotal = sum(price for price, quantity in items)
    return subtotal - discount
''',
    "test_cart.py": """\
import unittest

from cart import total


class Total(unittest.TestCase):
    def test_quantities(self):
        self.assertEqual(total([(250, 2), (100, 3)]), 800)

    def test_discount(self):
        self.assertEqual(total([(2000, 1)], discount=10), 1800)
""",
}


def opening(pace: float) -> Callable[[Seen], Reply]:
    return _paced(
        pace,
        ["I'll see what fails first.", Call("bash", command=TEST)],
        [Call("read_file", path="cart.py")],
        [
            "Two bugs. First, quantities are ignored.",
            Call(
                "edit_file", path="cart.py", old_string="sum(price for", new_string="sum(price * quantity for"
            ),
        ],
        [Fail.usage_limit(resets_in=3 * 3600)],
    )


def ending(pace: float) -> Callable[[Seen], Reply]:
    old, new = "    return subtotal - discount", "    return subtotal * (100 - discount) // 100"
    return _paced(
        pace,
        [
            "Quantities are done. Second, the discount is taken as cents.",
            Call("edit_file", path="cart.py", old_string=old, new_string=new),
        ],
        [Call("bash", command=TEST)],
        ["Fixed both: total() now counts quantities and takes the discount as a percentage."],
    )


def _paced(pace: float, *steps: list[str | Action]) -> Callable[[Seen], Reply]:
    """`pace` is the seconds before each step, for a person to read the last."""
    return script(*([Pause(pace), *step] for step in steps))
