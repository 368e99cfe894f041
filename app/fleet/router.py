"""The policy, as a request router of Ray Serve. It runs in the ingress, on a thread of Ray's."""

from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from loramux.app.fleet.holders import ResidencyLookup
from loramux.app.fleet.policy import RoutingPolicy


class ResidencyRouter(RequestRouter):
    """Ray Serve's request router for a fleet. It prefers the replicas that hold the request's adapter."""

    def initialize_state(self, **settings: Any) -> None:
        self._policy = RoutingPolicy()
        self._holders = ResidencyLookup(url) if (url := settings["redis_url"]) else None

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request
        pending_request.routing_context.should_backoff = True  # if none of them answers
        adapter, is_work, failed = pending_request.args
        replicas = {replica.replica_metadata["name"]: replica for replica in candidate_replicas}
        holders = {}
        if adapter and self._holders:
            holders = await self._holders.of(adapter, candidate_replicas[0].replica_metadata["store"], list(replicas))
        open = {name: self.replica_queue_len_cache.get(each.replica_id) or 0 for name, each in replicas.items()}
        order = sorted(self._policy.order(adapter, open, holders), key=failed.__contains__)
        if is_work:
            self._policy.count(order[0], len(order))
        return [[replicas[name]] for name in order]
