"""What the ingress remembers of pauses and sleeps."""

from itertools import product

from loramux.app.fleet.control_state import ControlState

PARTS = [frozenset(each) for each in ([], ["weights"], ["kv_cache"], ["weights", "kv_cache"])]
STATES = [ControlState(*each) for each in product((False, True), PARTS)]


def test_a_replica_in_any_state_is_brought_to_the_fleets_whether_or_not_its_own_is_known():
    for state, wanted, known in product(STATES, STATES, (True, False)):
        for path, query in wanted.calls_from(state if known else None):
            state = state.after(path, query.encode(), b"")
        assert state == wanted


def test_it_reads_levels_tags_and_bodies_as_a_replica_does():
    awake, asleep = STATES[0], STATES[-1]
    assert awake.after("/sleep", b"", b"") == asleep and awake.after("/sleep", b"level=0", b"") == ControlState(True)
    assert awake.after("/release_memory_occupation", b"", b'{"tags": ["cuda_graph"]}').released == {"kv_cache"}
    assert asleep.after("/resume_memory_occupation", b"", b"") == ControlState(paused=True)
    assert asleep.after("/wake_up", b"tags=x", b"") == asleep.after("/resume_memory_occupation", b"", b"{") == asleep
