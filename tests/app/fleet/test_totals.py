"""The fleet's status from those of its replicas."""

import json

from loramux.app.fleet.totals import total_status


def test_each_adapters_tokens_and_steps_are_summed():
    one = {"steps": 5, "speculation": {"a": {"tokens": 9, "steps": 3}}}
    two = {"steps": 7, "speculation": {"a": {"tokens": 2, "steps": 2}, "b": {"tokens": 8, "steps": 4}}}
    total = json.loads(total_status({"1": json.dumps(one).encode(), "2": json.dumps(two).encode()}))
    assert total["speculation"] == {"a": {"tokens": 11, "steps": 5}, "b": {"tokens": 8, "steps": 4}}
