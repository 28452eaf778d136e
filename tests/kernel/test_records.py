import gc
import pickle
from functools import reduce

import attrs
import pytest

from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.state import Mailbox, Turn
from conjure.support.records import LONG_VECTOR, appended, replace, span
from tests.kernel.table import Table


def test_a_changed_copy_is_as_frozen_as_its_source():
    turn = Turn(1, ("root:1",))
    changed = replace(turn, step=2, call="c")
    assert (changed, turn.step) == (attrs.evolve(turn, step=2, call="c"), 1)
    assert type(changed) is Turn and pickle.loads(pickle.dumps(changed)) == changed
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        changed.step = 3
    with pytest.raises(AttributeError):
        replace(turn, no_such_field=1)


def test_a_long_vector_keeps_its_items_and_shows_the_collector_few():
    vector = Mailbox().inbox
    for number in range(3 * LONG_VECTOR):
        earlier, vector = vector, appended(vector, number)
    assert list(vector) == list(range(3 * LONG_VECTOR)) and len(earlier) == len(vector) - 1
    assert pickle.loads(pickle.dumps(vector)) == vector
    assert len(gc.get_referents(vector)) < 32


@pytest.mark.parametrize("size", [0, 5, LONG_VECTOR + 5])
@pytest.mark.parametrize("bounds", [(0, None), (2, 4), (4, 2), (-3, None), (3, 10**6), (0, 0)])
def test_a_span_is_the_slice(size, bounds):
    vector = reduce(appended, range(size), Mailbox().inbox)
    assert span(vector, *bounds) == list(range(size))[slice(*bounds)]


@pytest.mark.slow
def test_a_long_conversation_shows_the_collector_few_items():
    table = Table(role_prompt="Talk.", tools=())
    for number in range(turns := LONG_VECTOR // 2 + 2):
        table.do(cmd.Send(USER, ROOT, f"Question {number}"))
        table.says(ROOT, f"Answer {number}")
    items = table.d.conversations[ROOT].items
    assert len(items) == 2 * turns and len(gc.get_referents(items)) < 32
    assert len(table.planner.last_request.messages) == 2 * turns - 1
    table.check()
