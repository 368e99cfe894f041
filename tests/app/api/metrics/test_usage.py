from loramux.app.api.auth.callers import Caller
from loramux.app.api.metrics import usage as usage_module
from loramux.app.api.metrics.usage import UsageMetrics
from loramux.app.api.serving.context import RequestContext
from loramux.app.api.serving.request import GenerationRequest, Options


def test_an_idle_adapter_gives_its_label_to_a_new_one(monkeypatch):
    usage, caller = UsageMetrics(2, is_registered=lambda id: True), Caller("key")

    def counts_after(ids):
        for id in ids:
            request = GenerationRequest(input="x", adapters=[(id, 1.0)], options=Options())
            context = RequestContext("id", None, None, caller=caller, uses_model=True, requests=[request])
            usage.end(context, "/generate")
        [family] = [family for family in usage.registry.collect() if family.name == "loramux_requests"]
        return {sample.labels["adapter"]: sample.value for sample in family.samples}

    assert counts_after("abcda") == {"a": 2, "b": 1, "(other)": 2}
    monkeypatch.setattr(usage_module, "IDLE", 0)
    assert counts_after("c") == {"a": 2, "c": 1, "(other)": 2}
    assert len(counts_after(map(str, range(1000)))) == 3
