"""Scoring answers, and arrivals at a rate."""

import asyncio

import pytest

from paceline.commands.support.bench.clients import Sample
from paceline.commands.support.bench.runs import Entrant, measure, parse_modes
from paceline.commands.support.bench.scoring import is_right
from paceline.commands.support.prompts import Prompt
from paceline.frontend.request.options import Options


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("3 and 4 make $1,200.00.", "She has 3+4 = <<3+4=7>>7\n#### 1200", True),
        ("#### Step 1\nIt is 12-5", "5", True),
        ("It fell to -5.", "5", False),
        ("So \\boxed{\\dfrac{1}{2}}, from 3.", "0.5", True),
        (
            "\\boxed{\\left( 3, \\frac{\\pi}{2} \\right)}",
            "Thus $\\boxed{(3,\\frac{\\pi}{2})}$.",
            True,
        ),
        ("\\boxed{90^\\circ}", "90", True),
        ("\\boxed{\\text{Ann}}", "Ann", True),
        ("7 at first, but 8", "7", False),
        ("1/0", "1", False),
        ("No idea", "", False),
    ],
)
def test_scoring(reply, answer, right):
    assert is_right(reply, answer) == right


def test_arrivals_keep_their_rate_and_only_prompts_with_answers_are_scored(monkeypatch):
    delays = []

    async def client(prompt, options):
        sample = Sample(tokens=1)
        sample.receive(prompt)
        return sample

    async def sleep(seconds):
        delays.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    prompts = [Prompt(prompt="7", answer=answer) for answer in (7, 8, None, 7.0)] * 100
    entrants = {word: Entrant(client, each) for word, each in parse_modes("off,auto").items()}
    runs = asyncio.run(measure(entrants, prompts, 400, Options(), rate=10))
    assert [run.accuracy for run in runs] == [2 / 3] * 2
    assert delays[:400] == delays[400:] == sorted(delays[:400])
    assert delays[-1] == pytest.approx(40, rel=0.15)
