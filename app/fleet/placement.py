"""How replicas divide a cluster's machines and GPUs."""

import math
from typing import NamedTuple

from loramux.app.common.startup import CannotStart


class Placement(NamedTuple):
    gpus: float  # what each asks of Ray
    sharers: int  # the most on one device
    neighbours: int  # the most on one machine


def place(replicas: int, device: str, gpus_of_nodes: list[int], ranks: int) -> Placement:
    if device == "cpu":
        neighbours = math.ceil(replicas / len(gpus_of_nodes))
        return Placement(0, neighbours, neighbours)
    if not sum(gpus_of_nodes):
        raise CannotStart("Ray's cluster has no GPU. Add a node that has one, or use --device cpu.")
    if ranks > 1:  # Ray shares only single GPUs, and a replica's ranks are on one machine
        room = [gpus // ranks for gpus in gpus_of_nodes]
        if sum(room) < replicas:
            raise CannotStart(
                f"Ray's cluster has room for {sum(room)} replicas of {ranks} GPUs on one machine, not {replicas}. "
                "Lower --replicas or --tensor-parallel."
            )
        return Placement(ranks, 1, min(replicas, max(room)))
    sharers = math.ceil(replicas / sum(gpus_of_nodes))
    return Placement(10_000 // sharers / 10_000, sharers, min(replicas, sharers * max(gpus_of_nodes)))  # Ray's unit
