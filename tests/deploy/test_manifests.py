import os
import re
import subprocess
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import typer
import yaml
from obstore.store import S3Store

from loramux.app.cli.main import app
from loramux.app.cli.serve import parse_size
from loramux.app.doctor.machine import LEAST_SHARED_MEMORY
from tests.support.paths import ROOT
from tests.support.server.manifests import build, container, objects, pods

OLDEST = "1.30"  # the first in which preStop can sleep
CUSTOM = {"InferencePool", "HTTPRoute"}  # test_api_server.py has their schemas
SERVE = typer.main.get_command(app).commands["serve"]


def server_flags():
    command, *flags = container("loramux")["args"]
    assert command == "serve"
    return SERVE.make_context("serve", flags).params


def selected(labels):
    [name] = [name for name, pod in pods().items() if labels.items() <= pod["metadata"]["labels"].items()]
    return name


def ports(name):
    return {port["name"]: port["containerPort"] for port in container(name)["ports"]}


def behind(service, port):
    """The workload that a Service's port leads to, and the port there."""
    spec = objects("Service")[service]["spec"]
    [target] = [entry["targetPort"] for entry in spec["ports"] if entry["port"] == port]
    name = selected(spec["selector"])
    return name, ports(name)[target]


def test_built_in_kinds_fit_their_schemas():
    for item in build("gateway"):
        if item["kind"] not in CUSTOM:
            assert kubernetes_validate.validate(item, OLDEST, strict=True) == OLDEST


def test_the_schemas_refuse_a_misspelt_field():
    service = objects("Service")["loramux"] | {"spec": {"ports": [{"port": 1, "targetport": 1}]}}
    with pytest.raises(kubernetes_validate.ValidationError, match="targetport"):
        kubernetes_validate.validate(service, OLDEST, strict=True)


def test_only_the_gateway_opens_the_metrics():
    [changed] = [item for item in build("base") if item not in build("gateway")]
    [server] = changed["spec"]["template"]["spec"]["containers"]
    assert server | {"args": [*server["args"], "--gateway-metrics"]} == container("loramux")
    [rule] = objects("NetworkPolicy")["loramux"]["spec"]["ingress"]
    picker, others = rule["from"]
    assert selected(picker["podSelector"]["matchLabels"]) == "picker"
    [label] = map("=".join, others["namespaceSelector"]["matchLabels"].items())
    assert label in (ROOT / "docs/kubernetes.md").read_text()


def test_grafana_gets_a_password_of_its_own_and_keeps_it(tmp_path):
    def password(data):
        data.mkdir(exist_ok=True)
        command = ["sh", ROOT / "deploy/monitoring/grafana/start.sh", "printenv", "GF_SECURITY_ADMIN_PASSWORD"]
        return subprocess.check_output(command, env=os.environ | {"GF_PATHS_DATA": str(data)}, text=True).strip()

    first = password(tmp_path / "one")
    assert len(first) == 48 and password(tmp_path / "one") == first != password(tmp_path / "other")


def test_every_variable_is_one_that_the_server_reads():
    names = {variable["name"] for variable in container("loramux")["env"]}
    for file in "compose.yaml", "compose.gpu.yaml":
        names |= set(yaml.safe_load((ROOT / file).read_text())["services"]["server"].get("environment", ()))
    names |= set(re.findall(r"LORAMUX_\w+", (ROOT / "Dockerfile").read_text()))
    flags = {f"LORAMUX_{parameter.name.upper()}" for parameter in SERVE.params}
    for_bucket = {name for name in names if name.startswith("AWS_")}
    assert names - flags - for_bucket == {"HF_TOKEN", "REDIS_PASSWORD"}

    S3Store("unused", config=dict.fromkeys(for_bucket, "true"))  # refuses a name that it does not know
    with pytest.raises(Exception, match=r"(?i)aws_endpiont"):
        S3Store("unused", config={"AWS_ENDPIONT": "true"})


def test_a_pod_has_time_to_drain_and_to_start():
    server, pod = container("loramux"), pods()["loramux"]["spec"]
    needed = server["lifecycle"]["preStop"]["sleep"]["seconds"] + server_flags()["drain_timeout"] + 5
    assert pod["terminationGracePeriodSeconds"] >= needed
    start = server["startupProbe"]["periodSeconds"] * server["startupProbe"]["failureThreshold"]
    assert objects("Deployment")["loramux"]["spec"]["progressDeadlineSeconds"] > start
    assert pod["enableServiceLinks"] is False


def test_nccl_has_its_shared_memory():
    [mount] = [each["name"] for each in container("loramux")["volumeMounts"] if each["mountPath"] == "/dev/shm"]
    [volume] = [each["emptyDir"] for each in pods()["loramux"]["spec"]["volumes"] if each["name"] == mount]
    composed = yaml.safe_load((ROOT / "compose.gpu.yaml").read_text())["services"]["server"]["shm_size"]
    assert volume["medium"] == "Memory"
    assert min(parse_size(volume["sizeLimit"] + "B"), parse_size(composed)) >= LEAST_SHARED_MEMORY


def test_the_server_can_reach_redis_and_the_bucket():
    [endpoint] = [variable["value"] for variable in container("loramux")["env"] if variable["name"] == "AWS_ENDPOINT"]
    for name, url in ("redis", urlsplit(server_flags()["redis_url"])), ("bucket", urlsplit(endpoint)):
        policy = objects("NetworkPolicy")[name]["spec"]
        [rule] = policy["ingress"]
        assert selected(policy["podSelector"]["matchLabels"]) == name
        assert [selected(peer["podSelector"]["matchLabels"]) for peer in rule["from"]] == ["loramux"]
        assert [(name, ports(name)[entry["port"]]) for entry in rule["ports"]] == [behind(url.hostname, url.port)]


def test_the_route_leads_to_the_servers_port():
    server = "loramux", server_flags()["port"]
    [to_pool], [to_service] = (rule["backendRefs"] for rule in objects("HTTPRoute")["loramux"]["spec"]["rules"])
    assert behind(to_service["name"], to_service["port"]) == server

    pool = objects("InferencePool")[to_pool["name"]]["spec"]
    assert (selected(pool["selector"]["matchLabels"]), *(port["number"] for port in pool["targetPorts"])) == server
    picker, port = behind(pool["endpointPickerRef"]["name"], pool["endpointPickerRef"]["port"]["number"])
    assert {f"--pool-name={to_pool['name']}", f"--grpc-port={port}"} <= set(container(picker)["args"])


def test_the_manual_makes_every_secret_that_a_pod_needs():
    manual = (ROOT / "docs/kubernetes.md").read_text().replace("\\\n", "")
    commands = re.findall(r"create secret generic (\S+)(.*)", manual)
    made = {(name, key) for name, rest in commands for key in re.findall(r"--from-literal=([\w-]+)=", rest)}
    sources = [variable.get("valueFrom", {}) for name in pods() for variable in container(name).get("env", ())]
    secrets = [source["secretKeyRef"] for source in sources if "secretKeyRef" in source]
    assert {(secret["name"], secret["key"]) for secret in secrets if not secret.get("optional")} == made
