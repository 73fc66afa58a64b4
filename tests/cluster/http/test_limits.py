"""Ingresses that hold one key to its limits, through a ledger that can be slow or lost."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from paceline.errors import OverLimit
from paceline.http import limits
from paceline.http.keys import Key
from paceline.router import ledger
from tests.clock import simulate


class Ingresses:
    def __init__(self, count, seed=0, **fields):
        self.key, self.ledger = Key(name="a", **fields), ledger.Ledger()
        self.ring, self.random = SimpleNamespace(named={"a": self.key}), random.Random(seed)
        self.all = [limits.Limits(self.ring, self._exchange) for _ in range(count)]
        self.tasks = [asyncio.create_task(each.run()) for each in self.all]

    async def _exchange(self, *message):
        await self.pause()
        standings = self.ledger.exchange(*message)
        await self.pause()
        return standings

    async def pause(self):
        await asyncio.sleep(self.random.randrange(8) / 1000)

    async def refusal(self, index):
        """None if it is admitted."""
        try:
            await self.all[index].enter(self.ring.named["a"])
        except OverLimit as error:
            return error.limit, error.seconds


async def beats():
    await asyncio.sleep(2.5 * limits.HEARTBEAT_SECONDS)


@pytest.mark.parametrize("seed", range(10))
def test_racing_requests_never_pass_the_limit_and_leak_no_place(seed):
    async def main():
        cluster, running, seen = Ingresses(3, seed, max_concurrent=4), set(), set()

        async def request(number):
            for _ in range(number):
                await cluster.pause()
            if not await cluster.refusal(number % 3):
                running.add(number)
                seen.add(len(running))
                try:
                    for _ in range(20):
                        await cluster.pause()
                finally:
                    running.remove(number)
                    cluster.all[number % 3].leave(cluster.key)

        tasks = [asyncio.create_task(request(number)) for number in range(90)]
        for task in tasks[5::5]:
            for _ in range(6):
                await cluster.pause()
            task.cancel()
        await asyncio.wait(tasks)
        assert max(seen) == 4
        await beats()
        refusals = [await cluster.refusal(number % 3) for number in range(5)]
        assert refusals == 4 * [None] + [("max_concurrent", 1)]

    simulate(main(), ledger)


def test_a_client_that_waits_for_each_reply_is_never_refused():
    async def main():
        cluster = Ingresses(2, max_concurrent=1)
        for number in range(20):
            assert await cluster.refusal(number % 2) is None
            asyncio.get_running_loop().call_later(0.1, cluster.all[number % 2].leave, cluster.key)

    simulate(main(), ledger)


def test_what_is_overspent_is_paid_off_and_retry_after_says_when():
    async def main():
        cluster = Ingresses(3, tokens_per_minute=600)
        cluster.all[0].spend(cluster.key, 500)
        cluster.all[1].spend(cluster.key, 1300)
        await beats()
        assert [await cluster.refusal(each) for each in range(3)] == 3 * [
            ("tokens_per_minute", 118)
        ]
        await asyncio.sleep(117)
        assert await cluster.refusal(2) == ("tokens_per_minute", 1)
        await asyncio.sleep(1)
        assert await cluster.refusal(2) is None
        cluster.ring.named["a"] = Key(name="a", tokens_per_minute=300)
        assert await cluster.refusal(0) == ("tokens_per_minute", 59)

    simulate(main(), ledger)


def test_a_dead_ingress_s_places_come_free():
    async def main():
        cluster = Ingresses(2, max_concurrent=1)
        assert await cluster.refusal(0) is None
        cluster.tasks[0].cancel()
        assert await cluster.refusal(1) == ("max_concurrent", 1)
        await asyncio.sleep(ledger.GONE_SECONDS)
        assert await cluster.refusal(1) is None

    simulate(main(), ledger)


def test_limits_hold_on_each_ingress_without_a_router_and_a_new_one_learns_the_old_sums():
    async def main():
        cluster = Ingresses(3, max_concurrent=2, tokens_per_minute=600)
        assert await cluster.refusal(0) is None
        cluster.all[0].spend(cluster.key, 500)
        await beats()
        cluster.ledger = None
        assert [await cluster.refusal(0) for _ in range(2)] == [None, ("max_concurrent", 1)]
        cluster.ledger = ledger.Ledger()
        await beats()
        assert await cluster.refusal(1) == ("max_concurrent", 1)
        cluster.all[1].spend(cluster.key, 200)
        await beats()
        assert await cluster.refusal(2) == ("tokens_per_minute", 2)  # 10, less the 8 gone by.

    simulate(main(), ledger)
