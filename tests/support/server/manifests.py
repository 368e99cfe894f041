"""The manifests, as the real kustomize builds them."""

import subprocess
from functools import cache

import yaml

from tests.support.paths import ROOT
from tests.support.server.services import program


@cache
def build(name):
    command = [program("kustomize", "kustomize"), "build", ROOT / "deploy/kubernetes" / name]
    return list(yaml.safe_load_all(subprocess.check_output(command)))


def objects(*kinds):
    return {item["metadata"]["name"]: item for item in build("gateway") if item["kind"] in kinds}


def pods():
    return {name: item["spec"]["template"] for name, item in objects("Deployment", "StatefulSet").items()}


def container(name):
    [only] = pods()[name]["spec"]["containers"]
    return only
