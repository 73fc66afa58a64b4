"""A rig under which one prompt breaks the engine that runs it."""

from unittest import mock

POISON = [13] * 13


def failing_on_poison(service):
    engine, step = service._engine, service._engine.step

    def poisoned(*arguments, **options):
        held = [*engine.scheduler.waiting, *engine.scheduler.running]
        if any(list(each.request.prompt) == POISON for each in held):
            raise RuntimeError("poisoned")
        return step(*arguments, **options)

    return mock.patch.object(engine, "step", poisoned)
