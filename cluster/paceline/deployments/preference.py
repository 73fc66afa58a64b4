"""Makes Serve send a call to the replica that our router chose. Serve's controller loads this."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class PreferringRouter(RequestRouter):
    """Reads `prefer` and `avoid` from the call. Within a rank, Serve takes the shortest queue."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # Or Serve retries without a pause.
        prefer, avoid = (
            pending_request.kwargs.get("prefer"),
            pending_request.kwargs.get("avoid", ()),
        )
        by_id = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        others = [replica for name, replica in by_id.items() if name not in avoid]
        return [[by_id[prefer]] if prefer in by_id else [], others or candidate_replicas]
