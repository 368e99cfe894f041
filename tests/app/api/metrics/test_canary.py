"""The figures of each version of a split."""

from collections import Counter

import msgspec
import pytest

from loramux.app.api.metrics.canary import CanaryMetrics
from loramux.app.api.serving.context import RequestContext
from loramux.app.fleet.totals import total_splits
from loramux.app.registry.splits import Draws, choose_version
from loramux.app.registry.store.records import Entry
from tests.support.server.serving import scrape, wait_until

ID, WEIGHTS = "canary", {1: 1, 2: 1}
USERS = {choose_version(ID, WEIGHTS, str(user)): user for user in range(20)}  # one for each version


@pytest.fixture
def split(server, world):
    def split(weights):
        server.http.put(f"/admin/adapters/{ID}", json={"tags": {"prod": weights, "plain": 1}}).raise_for_status()

    assert [server.add(ID, world.root / name)["version"] for name in "aba"] == [1, 2, 3]
    yield split
    server.http.delete(f"/admin/adapters/{ID}").raise_for_status()


def test_each_version_of_a_split_has_its_own_figures(server, split):
    def figures():
        return server.http.get("/admin/splits", params={"id": ID}).json()["tags"]

    def ask(version, **body):
        body = {"prompt": "x", "adapter_id": f"{ID}@prod", "user": USERS[version], "ignore_eos": True} | body
        return server.http.post("/generate", json={"max_new_tokens": 3, "temperature": 0} | body)

    split(WEIGHTS)
    for reference in ID, f"{ID}@2", f"{ID}@plain":  # these are not the split's
        ask(2, adapter_id=reference).raise_for_status()
    server.http.post("/tokenize", json={"model": f"{ID}@prod", "prompt": "x"}).raise_for_status()
    ask(1, n=2, max_new_tokens=5)
    ask(1, adapter_id=None, adapters=[{"id": f"{ID}@prod"}, {"id": "b"}])
    ask(2, stop_token_ids=ask(2).json()["output_ids"][:1])
    assert ask(2, max_new_tokens=10**6).json()["code"] == "prompt_too_long"
    wait_until(lambda: "prompt_too_long" in figures()["prod"]["2"]["outcomes"])

    split({1: 9, 2: 1})
    [(tag, report)], total = figures().items(), scrape(server)
    expected = {
        "1": ({"ok": 2}, {"length": 3}, 13),
        "2": ({"ok": 2, "prompt_too_long": 1}, {"length": 1, "stop": 1}, 4),
    }
    for version, (outcomes, reasons, tokens) in expected.items():
        own, labels = report[version], {"adapter": ID, "tag": tag, "split": "1,2", "version": version}
        assert (own["outcomes"], own["finish_reasons"], own["reply_tokens"]["sum"]) == (outcomes, reasons, tokens)
        assert {name: total("loramux_version_requests_total", outcome=name, **labels) for name in outcomes} == outcomes
        assert {name: total("loramux_version_finishes_total", reason=name, **labels) for name in reasons} == reasons
        assert total("loramux_version_reply_tokens_sum", **labels) == tokens
        for name in "first_token_seconds", "request_seconds":
            assert total(f"loramux_version_{name}_count", **labels) == sum(own[name]["counts"]) == 2
    assert total("loramux_version_reply_tokens_bucket", adapter=ID, version="1", le="4.0") == 1
    assert total("loramux_version_token_seconds_count", adapter=ID) == 3

    split({1: 9, 3: 1})
    assert [own["outcomes"] for own in figures()["prod"].values()] == [{}, {}], "a new canary is compared afresh"


def end(metrics, id, weights=WEIGHTS, refusal=None):
    context = RequestContext("id", None, None, draws=Draws("user"), refusal=refusal)
    context.draws.choose(id, "prod", weights)
    metrics.end(context)


@pytest.mark.parametrize(("idle", "counted", "uncounted"), [(600, {"a": 2, "b": 1}, 2), (0, {"d": 1, "a": 1}, 0)])
def test_splits_share_a_bounded_number_of_labels(idle, counted, uncounted):
    metrics, seen = CanaryMetrics(5, idle), Counter()
    for id in "abcda":
        end(metrics, id)
    families = {family.name: family.samples for family in metrics.collect()}
    for sample in families["loramux_version_requests"]:
        seen[sample.labels["adapter"]] += sample.value
    assert (seen, families["loramux_version_uncounted"][0].value) == (counted, uncounted)
    assert metrics.report(Entry(id="c", tags={"prod": WEIGHTS}), "here").uncounted == ["prod"] * bool(uncounted)


def test_a_fleet_adds_up_the_replicas_that_see_the_same_split():
    replies = {}
    for name, weights, refusal in ("x", WEIGHTS, None), ("y", WEIGHTS, "queue_timeout"), ("z", {1: 1, 3: 1}, None):
        end(metrics := CanaryMetrics(2, 600), ID, weights, refusal)
        report = metrics.report(Entry(id=ID, tags={"prod": weights}), name)
        report.tags["prod"][1].reply_tokens.observe(16)
        replies[name] = msgspec.json.encode(report)
    total = msgspec.json.decode(total_splits(replies))
    assert total["replicas"] == ["x", "y", "z"]
    assert total["tags"]["prod"][str(choose_version(ID, WEIGHTS, "user"))]["outcomes"] == {"ok": 1, "queue_timeout": 1}
    lengths = total["tags"]["prod"]["1"]["reply_tokens"]
    assert (lengths["counts"][:3], lengths["sum"]) == ([0, 2, 0], 32)
