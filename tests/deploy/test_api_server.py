"""A real kube-apiserver, with no nodes, checks every kind: its schema, its other rules, and pod security."""

import os
import secrets
import subprocess

import httpx
import pytest
import yaml

from tests.support.server.manifests import build, objects
from tests.support.server.services import Service, free_ports, program

pytestmark = pytest.mark.kubernetes


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    definitions = os.environ.get("CRDS") or pytest.fail("Set CRDS to a folder of definitions: see docs/support.md.")
    data, folder = tmp_path_factory.mktemp("etcd"), tmp_path_factory.mktemp("api-server")
    port, *others = free_ports(3)
    url, (clients, peers) = f"https://127.0.0.1:{port}", (f"http://127.0.0.1:{other}" for other in others)
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},tests,tests,system:masters\n")
    (folder / "config").touch()
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
    etcd = [
        program("etcd", "etcd"),
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
    ]
    api_server = [
        program("kube-apiserver", "kubernetes-server"),
        f"--etcd-servers={clients}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--cert-dir=.",
        "--token-auth-file=tokens",
        "--service-account-issuer=tests",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
    ]
    client = [program("kubectl", "kubernetes-client"), f"--server={url}", f"--token={token}"]
    client += [f"--kubeconfig={folder}/config", f"--cache-dir={folder}/cache", "--insecure-skip-tls-verify"]

    def answers(address):
        headers = {"Authorization": f"Bearer {token}"}
        return lambda: httpx.get(address, headers=headers, verify=False, trust_env=False).is_success

    def run(*arguments, items=()):
        return subprocess.run([*client, *arguments], input=yaml.safe_dump_all(items), capture_output=True, text=True)

    with Service(etcd, data, answers(f"{clients}/health")), Service(api_server, folder, answers(f"{url}/readyz")):
        for step in ["create", "-f", definitions], ["wait", "--for=condition=Established", "crd", "--all"]:
            done = run(*step)
            assert done.returncode == 0, done.stderr
        yield run


@pytest.fixture(scope="module")
def applied(kubectl):
    return kubectl("apply", "--validate=strict", "-f", "-", items=build("gateway"))


def test_every_object_is_accepted_without_a_warning(applied):
    assert (applied.returncode, applied.stderr) == (0, "")
    assert applied.stdout.count(" created\n") == len(build("gateway"))


@pytest.mark.parametrize(
    ("kind", "right", "wrong", "complaint"),
    [
        ("InferencePool", "FailOpen", "Open", "Unsupported value"),
        ("HTTPRoute", "timeouts", "timeout", "unknown field"),
        ("HTTPRoute", "value: /generate", "value: generate", "absolute path"),
        ("Deployment", "runAsNonRoot: true", "runAsNonRoot: false", "violate PodSecurity"),
    ],
)
def test_a_mistake_is_not(kubectl, applied, kind, right, wrong, complaint):
    item = yaml.safe_load(yaml.safe_dump(objects(kind)["loramux"]).replace(right, wrong))
    assert complaint in kubectl("apply", "--validate=strict", "--dry-run=server", "-f", "-", items=[item]).stderr
