"""The stand-in for a card, its clock, and the limits that a rehearsal holds a step to."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paceline_kernels.transfers import Download
from tools.gpu_rehearse.card import Card
from tools.gpu_rehearse.clock import Clock
from tools.gpu_rehearse.host_worker import Timer

pytest.importorskip("triton", reason="Triton is only installed on Linux")

from tools.gpu_rehearse import report
from tools.gpu_rehearse.compiler import Compiled
from tools.gpu_rehearse.launches import Launch
from tools.gpu_rehearse.steps import Step


@pytest.fixture
def card():
    with (card := Card(90, "cpu")).installed():
        yield card


@pytest.fixture
def work(monkeypatch):
    """The only thing that takes CPU time."""
    spent = []
    monkeypatch.setattr(time, "thread_time", lambda: sum(spent))
    return spent.append


def test_host_time_is_serial_only_while_the_card_is_idle(work):
    clock = Clock()
    work(2)
    with clock.launch(1):
        work(100)
        clock.enqueue(5)
    work(3)
    clock.stop()
    assert (clock.host, clock.serial) == (6, 3)
    work(4)
    clock.stop()
    assert (clock.host, clock.serial) == (10, 5)


def test_background_work_counts_only_if_it_is_waited_for(work, card):
    future = ThreadPoolExecutor().submit(work, 5)
    work(1)
    card.clock.stop()
    assert card.clock.serial == 1
    future.result()
    assert (card.clock.host, card.clock.serial) == (1, 5)


@pytest.mark.parametrize(("pinned", "seconds"), [(False, 7), (True, 0)])
def test_a_copy_costs_the_host_unless_it_is_pinned(work, card, monkeypatch, pinned, seconds):
    values = torch.ones(4, pin_memory=pinned)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda destination, _: work(7) or destination)
    values.to(card.device, non_blocking=True)
    assert card.clock.host == pytest.approx(seconds, abs=1e-3)


def test_the_card_keeps_its_memory_apart(card):
    doubled = torch.arange(4).to(card.device)[1:] * 2
    assert (doubled.is_cuda, doubled.device, card.clock.waits) == (True, card.device, 1)
    assert Download(doubled).result().tolist() == [2, 4, 6]
    assert card.clock.waits == 2
    for mistake in (doubled.numpy, lambda: doubled + torch.ones(3)):
        with pytest.raises(RuntimeError, match="mixes"):
            mistake()


@pytest.mark.parametrize(("name", "drafts"), [("chain-15", 15), ("tree-63-prices-lookup", 63)])
def test_host_times_are_of_full_drafts_that_are_partly_accepted(card, name, drafts):
    figures = Timer(card).time(name)
    assert figures["drafts"] == drafts
    assert 2 < figures["accepted"] < 10
    assert 0 < figures["serial_ms"] < figures["host_ms"]


def step(name, launches=1, read=100, captures=0, graphed=True):
    launch = Launch("some_kernel", 0, 0, (None, (), {}), graphed)
    return Step(name, [launch] * launches + [launch._replace(drafts=True)], read, 1, captures)


@pytest.mark.parametrize(
    ("model", "steps", "form", "fault"),
    [
        ("27b", [step("chain", launches=650)], (255, 0, 99 * 1024), None),
        ("27b", [step("chain", launches=651)], (1, 0, 0), "651 launches"),
        ("8b", [step("plain"), step("chain", read=113)], (1, 0, 0), None),
        ("8b", [step("plain"), step("chain", read=114)], (1, 0, 0), "1.140 plain steps"),
        ("8b", [step("tree")], (1, 8, 0), "spills 8 bytes"),
        ("8b", [step("prompt", graphed=False)], (1, 8, 0), None),
        ("8b", [step("tree")], (1, 0, 100 * 1024), "shared memory"),
        ("8b", [step("sampled", captures=1)], (1, 0, 0), "does not capture"),
        ("8b", [step("plain")], (), "fails to compile"),
    ],
)
def test_limits(monkeypatch, model, steps, form, fault):
    monkeypatch.setattr(report, "compile_launch", lambda *_: Compiled(*form, ""))
    found = report.Report()
    found.add(model, 86, steps, kernels="")
    assert [fault in each for each in found.faults()] == ([True] if fault else [])


def test_the_limit_on_instructions():
    counts = {("Q4_K", 86): {1: 5.1}, ("Q6_K", 86): {1: 8.0}, ("Q5_K", 86): {1: 20.0}}
    faults = report.Report(instructions=counts).faults()
    assert list(faults) == ["Q4_K on sm_86: 5.10 instructions, over 5"]
