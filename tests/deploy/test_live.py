"""The probes, the route and the dashboard, against a server that was started with the manifests' flags."""

import json
import re

import httpx
import promql_parser
import pytest
import yaml
from promql_parser import AggregateExpr, MatchOp, MatrixSelector, VectorSelector

from tests.support.models.tiny import make_adapter
from tests.support.paths import ROOT
from tests.support.server.manifests import container, objects
from tests.support.server.services import redis_server
from tests.support.server.serving import scrape, serve

pytestmark = pytest.mark.soak

MONITORING = ROOT / "deploy/monitoring"
DASHBOARD = json.loads((MONITORING / "grafana/dashboards/loramux.json").read_text())
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy")
    _, _, *flags = container("loramux")["args"]
    with redis_server(folder) as redis:
        here = "--port=0", f"--store={folder}/store", f"--redis-url={redis.url}", "--host-adapter-memory=64MiB"
        with serve(model_folder, *flags, *here) as server:  # the last of a repeated flag counts
            yield server


@pytest.fixture(scope="module")
def stranger(server):
    """Sends no key, like the kubelet and the picker."""
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def series(server, model_folder):
    """The labels of each series that Prometheus would keep."""
    for seed in 1, 2:
        server.add("split", make_adapter(model_folder, model_folder.parent / f"split-{seed}", seed=seed))
    server.http.put("/admin/adapters/split", json={"tags": {"prod": {1: 1, 2: 1}}}).raise_for_status()
    server.generate(prompt="a prompt", adapter_id="split@prod", max_new_tokens=3, ignore_eos=True)
    assert server.http.post("/generate", json={"prompt": "x", "adapter_id": "absent"}).status_code == 404
    [job] = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())["scrape_configs"]
    [drop] = job["metric_relabel_configs"]
    target = {"job": job["job_name"], "instance": "server:8000"}
    kept = [sample for sample in scrape(server).samples if not re.fullmatch(drop["regex"], sample.name)]
    return [target | {"__name__": "up"}, *(target | sample.labels | {"__name__": sample.name} for sample in kept)]


def labels_of(node, series):
    """The labels of a query's result. Fails if it selects nothing, or names a label that is not there."""
    if isinstance(node, MatrixSelector):
        node = node.vector_selector
    if isinstance(node, VectorSelector):
        found = [labels for labels in series if labels["__name__"] == node.name]
        for matcher in node.matchers.matchers:
            pattern = matcher.value if matcher.op == MatchOp.Re else re.escape(matcher.value)
            assert matcher.op in (MatchOp.Re, MatchOp.Equal)
            found = [one for one in found if matcher.name in one and re.fullmatch(pattern, one[matcher.name])]
        assert found, f"Nothing is exported as {node}."
        return set(found[0])
    if isinstance(node, AggregateExpr):
        inner, by = labels_of(node.expr, series), set(node.modifier.labels if node.modifier else ())
        assert by <= inner, f"{node} groups by a label that is not exported."
        return inner if str(node.op) == "topk" else by
    if isinstance(node, promql_parser.BinaryExpr):
        left = labels_of(node.lhs, series)
        assert left == labels_of(node.rhs, series), f"The sides of {node} do not match."
        return left
    inner = labels_of(node.args[-1], series)
    assert node.func.name != "histogram_quantile" or "le" in inner, f"{node} has lost its buckets."
    return inner


def result_labels(query, series):
    query = re.sub(r"\$(\w+)", lambda use: VARIABLES[use[1]]["allValue"], query.replace("$__rate_interval", "1m"))
    return labels_of(promql_parser.parse(query), series)


def test_every_query_of_the_dashboard_names_what_is_exported(series):
    targets = [target for panel in DASHBOARD["panels"] if panel["type"] != "row" for target in panel["targets"]]
    assert targets
    for target in targets:
        assert set(re.findall(r"{{(.*?)}}", target["legendFormat"])) <= result_labels(target["expr"], series)
    for variable in VARIABLES.values():
        if variable["type"] == "query":
            query, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert label in result_labels(query, series)


@pytest.mark.parametrize(
    "query",
    [
        "rate(loramux_requests[1m])",
        'loramux_adapters{tier="gpu"}',
        'loramux_adapters{adapter=~"$adapter"}',
        "sum by (caller) (loramux_adapters)",
        "loramux_adapters / loramux_kv_pages",
        "histogram_quantile(0.5, sum(loramux_token_seconds_bucket))",
        "vllm:num_requests_running",
    ],
)
def test_a_query_that_would_show_nothing_is_caught(series, query):
    with pytest.raises(AssertionError, match=r"exported|do not match|buckets"):
        result_labels(query, series)


def test_the_probes_pass_without_a_key(stranger):
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert stranger.get(container("loramux")[probe]["httpGet"]["path"]).status_code == 200


def test_the_picker_gets_its_gauges_without_a_key(stranger):
    names = set(re.findall(r"(?m)^[\w:]+", stranger.get("/metrics").text))
    assert {"vllm:lora_requests_info", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"} <= names
    assert all(name.startswith("vllm:") for name in names)


def test_every_path_of_the_route_exists_and_needs_a_key(server, stranger):
    rules = objects("HTTPRoute")["loramux"]["spec"]["rules"]
    for path in (match["path"]["value"] for rule in rules for match in rule["matches"]):
        method, statuses = ("GET", [200]) if path in ("/v1/models", "/tokenizer_info") else ("POST", [400, 422])
        assert server.http.request(method, path, json={}).status_code in statuses, path
        assert stranger.request(method, path, json={}).status_code == 401, path
