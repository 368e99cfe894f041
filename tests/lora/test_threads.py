import random
import threading

import pytest

from loramux.lora.threads import HELPERS, side_by_side


def test_results_keep_their_order_and_the_first_error_is_raised_once_no_call_runs():
    rng, running = random.Random(0), set()

    def call(item):
        running.add(item)
        try:
            bytes(20_000 * (item % 7))
            if item in failing:
                raise ValueError(item)
            return -item
        finally:
            running.remove(item)

    for count in range(60):
        failing = rng.sample(range(count), min(count, count % 3))
        if failing:
            with pytest.raises(ValueError, match=f"^{min(failing)}$"):
                side_by_side(call, range(count))
        else:
            assert side_by_side(call, range(count)) == [-n for n in range(count)]
        assert not running


def test_a_job_that_has_every_helper_holds_up_no_other():
    all_busy, release = threading.Barrier(HELPERS + 2, timeout=60), threading.Event()
    large = threading.Thread(
        target=side_by_side, args=[lambda _: (all_busy.wait(), release.wait()), range(HELPERS + 1)]
    )
    large.start()
    try:
        all_busy.wait()
        assert side_by_side(str, range(3)) == ["0", "1", "2"]
    finally:
        release.set()
        large.join()
