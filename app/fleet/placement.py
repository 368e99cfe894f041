"""How replicas divide a cluster's machines and GPUs."""

import math
from typing import NamedTuple

from loramux.app.launch import CannotStart


class Placement(NamedTuple):
    gpus: float  # what each asks of Ray
    sharers: int  # the most on one device
    neighbours: int  # the most on one machine


def place(replicas: int, device: str, gpus_of_nodes: list[int]) -> Placement:
    if device == "cpu":
        neighbours = math.ceil(replicas / len(gpus_of_nodes))
        return Placement(0, neighbours, neighbours)
    if not sum(gpus_of_nodes):
        raise CannotStart("Ray's cluster has no GPU. Add a node that has one, or use --device cpu.")
    sharers = math.ceil(replicas / sum(gpus_of_nodes))
    return Placement(10_000 // sharers / 10_000, sharers, min(replicas, sharers * max(gpus_of_nodes)))  # Ray's unit
