"""What comes out of task groups."""

import pytest

from veil.core.errors import StoreError, ungrouped


def test_a_bug_leaves_nested_groups_before_an_expected_failure_and_keeps_its_cause():
    bug = KeyError("bug")
    bug.__cause__ = cause = OSError("cause")
    with pytest.raises(KeyError) as caught, ungrouped():
        raise ExceptionGroup("outer", [StoreError("locked"), ExceptionGroup("inner", [bug])])
    assert caught.value is bug
    assert bug.__cause__ is cause
