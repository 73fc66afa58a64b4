"""Front end, router and both engines in this process, for `generate` and `bench`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.preflight import resolve_models
from paceline.loading.engines import load_colocated
from paceline.router.router import Load, Plans, plan_load
from paceline.serving.service import TargetService
from paceline_workers.link.local import LocalLink


async def _plan(load: Load) -> Plans:
    return plan_load(load)


@asynccontextmanager
async def local_frontend(settings: Settings, routed: bool = True) -> AsyncIterator[Frontend]:
    """If every request will name its mode and budget, `routed=False` saves measuring costs."""
    models = resolve_models(settings)
    target, drafter = load_colocated(settings, models)
    service = TargetService(target, settings, _plan if routed and drafter else None)
    service.link = LocalLink(drafter) if drafter else None
    try:
        await asyncio.sleep(0)  # Lets the first plans arrive.
        yield Frontend(replace(models, max_model_len=target.model.positions), service.generate)
    finally:
        service.close()
