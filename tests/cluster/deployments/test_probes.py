"""The proxy's answers to probes, in front of a scripted application."""

import asyncio

import httpx2
import pytest
from starlette.responses import Response

from paceline.deployments import probes
from tests.clock import simulate


def statuses(*polled, draining=False, meanwhile=None):
    """Of `/live` and `/health`, once the polls have had these answers. None never answers."""
    script, used_up = list(polled), asyncio.Event()

    async def application(scope, receive, send):
        status = 503 if draining else 200
        if scope["path"] == "/health":
            if not script:
                used_up.set()
            if (status := script.pop(0) if script else None) is None:
                await asyncio.Event().wait()
        await Response(status_code=status)(scope, receive, send)

    async def probe():
        transport = httpx2.ASGITransport(probes.Probes(application))
        async with httpx2.AsyncClient(transport=transport, base_url="http://test") as http:
            await used_up.wait()
            if meanwhile:
                await meanwhile(http)
            return [(await http.get(path)).status_code for path in ("/live", "/health")]

    return simulate(probe(), probes)


@pytest.mark.parametrize(
    ("polled", "expected"),
    [
        ([], [503, 503]),
        ([404], [503, 503]),
        ([404, 503], [200, 503]),
        ([503, 200], [200, 200]),
        ([200, 503], [200, 503]),
        ([200, 500], [200, 200]),
        ([None, 200], [200, 200]),
    ],
)
def test_the_last_answer_stands_while_the_ingress_is_busy(polled, expected):
    assert statuses(*polled) == expected


@pytest.mark.parametrize(("path", "expected"), [("/-/healthz", 503), ("/v1/models", 200)])
def test_an_old_answer_stands_only_while_an_ingress_replies(path, expected):
    async def later(http):
        await asyncio.sleep(probes.PATIENCE_SECONDS)
        await http.get(path)

    assert statuses(200, meanwhile=later) == [expected] * 2


def test_a_probe_overtakes_the_burst_that_it_came_behind():
    """Connections arrive one a turn of the loop, as they are accepted."""
    answered = []

    async def burst():
        transport = httpx2.ASGITransport(probes.Probes(Response()))
        async with (
            httpx2.AsyncClient(transport=transport, base_url="http://test") as http,
            asyncio.TaskGroup() as group,
        ):
            for path in [*(f"/{number}" for number in range(30)), "/live"]:
                task = group.create_task(http.get(path))
                task.add_done_callback(lambda _, path=path: answered.append(path))
                await asyncio.sleep(0)

    simulate(burst(), probes)
    assert answered == ["/live", *(f"/{number}" for number in range(30))]


def test_a_draining_proxy_is_live_and_not_ready():
    assert statuses(200, draining=True) == [200, 503]
