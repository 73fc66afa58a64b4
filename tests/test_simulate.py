"""The simulation against what can be worked out by hand, and the router within it."""

from dataclasses import replace

import pytest

from paceline.simulation.cluster import simulate
from paceline.simulation.roofline import CARDS, Card, Roofline
from tools.simulate import LLAMA, QWEN


def test_one_request_takes_a_draft_and_a_step_for_each_round():
    tokens = sum(QWEN.acceptance**depth for depth in range(16))
    drafting = QWEN.drafter(16, 1)
    seconds = drafting + QWEN.target(16, 1)
    assert simulate(QWEN, 1, 1, 0).tokens_per_second == pytest.approx(tokens / seconds, rel=0.02)
    speed, busy, _ = simulate(QWEN, 1, 1, 1)
    assert 0.95 < speed * seconds / tokens < 1
    assert busy == pytest.approx(drafting / seconds, rel=0.05)


def test_a_row_reads_only_its_own_experts():
    card = Card(80, bytes_per_second=1e12 / 0.8, flops=1e20)
    mixture = Roofline(card, 1, weights=1e9, cache_bytes=0, experts=8e9, chosen=1 / 8)
    assert mixture(1, 1) == pytest.approx(0.5e-3 + 4e-3)
    assert mixture(1000, 1) == pytest.approx(0.5e-3 + 18e-3)


def test_prompts_take_their_time():
    prompted = replace(QWEN, prompt_tokens=1024, output_tokens=1024)
    without, slower = (simulate(each, 32, 1, 0).tokens_per_second for each in (QWEN, prompted))
    row_seconds = (QWEN.target(2048, 0) - QWEN.target(1024, 0)) / 1024
    assert 1 / slower - 1 / without == pytest.approx(row_seconds, rel=0.2)


@pytest.mark.parametrize(("scenario", "load"), [(QWEN, 16), (QWEN, 64), (LLAMA, 64)])
def test_a_short_pool_is_full_and_steady_and_still_beats_plain_decoding(scenario, load):
    speed, busy, swing = simulate(scenario, 12 * load, 12, 1)
    assert speed > 12 * load / scenario.target(load, load)
    assert busy > 0.8
    assert swing < 0.1


@pytest.mark.parametrize("load", [1, 32, 64])
def test_a_slow_drafter_is_asked_only_for_what_it_can_do_in_time(load):
    slow = replace(QWEN, drafter=replace(QWEN.drafter, card=CARDS["L4"]))
    assert simulate(slow, load, 1, 1).tokens_per_second > load / QWEN.target(load, load)
