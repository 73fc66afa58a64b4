"""Keeps the pools in step while a change rolls through them.

Serve rolls each pool by itself, and stops an old replica as soon as a new one has started. So a new
one that needs a change in another pool does not finish starting until that change is sure.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from paceline.config import Settings
from paceline.deployments.calls import Handle, call
from paceline.loading.models import Models
from paceline.router.router import Fit, Replica, Role

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_ROUTER_SECONDS = 30.0
"""After this long without a router, a replica starts all the same."""
_NEEDS: dict[Role, Sequence[tuple[Role, str]]] = {
    "target": [("ingress", "vocabulary"), ("drafter", "features")],
    "drafter": [("target", "weights"), ("target", "features")],
    "ingress": [("target", "weights"), ("target", "vocabulary")],
}


def fit_of(settings: Settings, models: Models) -> Fit:
    features = f"{models.vocabulary} {models.hidden_size} {models.taps} {models.max_model_len}"
    if settings.thin_link:
        features += f" projected by {models.drafter}"
    weights = f"{models.target} {models.adapters}"
    return Fit(weights, models.vocabulary, features if settings.drafter_replicas else "")


def awaited(own: Replica, replicas: Sequence[Replica]) -> set[Role]:
    """Targets go first, once the others have loaded. The others follow once a target serves."""

    def alike(role: Role, part: str, serving: bool) -> set[bool]:
        pool = (each for each in replicas if each.role == role and (each.serving or not serving))
        return {getattr(each.fit, part) == getattr(own.fit, part) for each in pool}

    return {
        role
        for role, part in _NEEDS[own.role]
        if getattr(own.fit, part)
        and False in alike(own.role, part, serving=True)
        and True not in alike(role, part, serving=own.role != "target")
    }


async def wait_for_turn(router: Handle, own: Callable[[], Replica]) -> None:
    """For the end of a constructor. The replica must be reporting already, as not yet serving."""
    heard_at, said = time.monotonic(), set[Role]()
    while time.monotonic() - heard_at < _ROUTER_SECONDS:
        try:
            replicas = await call(router.replicas)
        except Exception:
            replicas = None
        if replicas is not None:
            if not (roles := awaited(own(), replicas)):
                return
            if roles != said:
                logger.info("Waiting for a new %s", " and ".join(sorted(roles)))
            heard_at, said = time.monotonic(), roles
        await asyncio.sleep(_POLL_SECONDS)
