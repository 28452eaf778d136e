import pytest

from conjure.interpreters.store import locations
from tests.service.takeovers import trial


@pytest.mark.real
def test_three_replicas_serve_100_sessions_through_kills_freezes_and_a_crash(postgres, database, tmp_path):
    locations.root_of(database)  # while it is sure to be there
    tally = trial(postgres, database, tmp_path)
    assert (tally["kill"], tally["freeze"], tally["crash"]) == (2, 2, 1)
    assert tally["recoveries"] and tally["acknowledged ask"] and tally["acknowledged approve"]
