"""Calls from one replica to another. Every use of a handle goes through these."""

import asyncio
import contextvars
import uuid
from typing import Any

from ray.serve.context import _set_request_context
from ray.serve.handle import DeploymentHandle

Handle = DeploymentHandle[Any]

CALL_TIMEOUT_SECONDS = 3.0


def send(method: Any, *arguments: object, **options: object) -> Any:
    """`method.remote`, under an id of its own. The caller must read it to its end, or `cancel` it.

    Serve would give it the internal id of the request being served, and it indexes waiting calls
    by that id. Of two that wait at once it loses one, and then spins in search of it. Cancelling
    one request would also cancel every call that its siblings have made.
    """
    context = contextvars.copy_context()
    context.run(_set_request_context, _internal_request_id=uuid.uuid4().hex)
    return context.run(method.remote, *arguments, **options)


def cancel(response: Any) -> None:
    """`response.cancel` alone misses a call that has reached a replica but is yet to be read."""

    def cancel_assigned(assignment: Any) -> None:
        if not assignment.cancelled() and not assignment.exception():
            assignment.result().cancel()

    response._replica_result_future.add_done_callback(cancel_assigned)
    response._replica_result_future.cancel()


async def call(method: Any, *arguments: object, seconds: float = CALL_TIMEOUT_SECONDS) -> Any:
    """With a deadline, since Serve itself would wait for a replica forever."""
    response = send(method, *arguments)
    try:
        async with asyncio.timeout(seconds):
            return await response
    except BaseException:
        cancel(response)
        raise
