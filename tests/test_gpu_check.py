"""`make gpu-check` at toy sizes, so that it works on the day that a GPU is at hand."""

import json
import os
import subprocess
import sys

import pytest

from paceline_workers.checkpoints.formats import absent
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.local import LocalLink
from tests.support import ROOT
from tools.gpu_check import __main__ as gpu_check
from tools.gpu_check.batches import Batch
from tools.gpu_check.bench import Bench
from tools.gpu_check.goals import ratios
from tools.gpu_check.grammars import inside_a_string
from tools.gpu_rehearse.card import Card
from tools.gpu_rehearse.hollow import VOCAB_SIZE
from tools.gpu_rehearse.host_worker import Timer

pytest.importorskip("triton", reason="Triton is only installed on Linux")

from tools.gpu_check import timings
from tools.gpu_rehearse.steps import on_noting_card

MISSING = ["ray", "fastapi", "hypothesis", "llguidance", "paceline_kernels.cpu._core"]


def check(folder, stages, missing=MISSING):
    hiding = f"import sys; sys.modules.update(dict.fromkeys({missing}))"
    (folder / "sitecustomize.py").write_text(hiding)
    arguments = f"--toy --out {folder}/out.json --only {' '.join(stages)}"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(folder)}, check=True)
    results = json.loads((folder / "out.json").read_text())
    return {name: stage["figures"] for name, stage in results["stages"].items()}, results["ratios"]


@pytest.mark.slow
def test_engines_start_as_they_do_in_a_server(tmp_path):
    """Where Ray, the native core and the optional libraries cannot be imported."""
    figures, compared = check(tmp_path, ["hybrid", "split"])
    for stage in figures.values():
        assert "Triton" in stage["start_up"]["backend"]
        assert stage["start_up"]["cache_tokens"] >= 2 * stage["start_up"]["max_model_len"]
        assert stage["chain_15"]["tokens_per_round"] == 8
        assert stage["prompt_drafted"]["tokens"] == 8
    tree = figures["hybrid"]["tree_22"]
    assert (tree["drafts_per_round"], tree["tokens_per_round"]) == (22, 8)
    assert figures["split"]["chain_7_2_requests"]["drafts_per_round"] == 7
    assert set(figures["hybrid"]["texts_parting"]["parted"]) == {"chain", "tree", "batch"}
    assert [ratio["goal"] for ratio in compared] == ["at most 1.35", "at most 1.5", ""]


@pytest.mark.long
@pytest.mark.parametrize("missing", [MISSING, []], ids=["bare", "installed"])
def test_every_stage(tmp_path, missing):
    figures, compared = check(tmp_path, gpu_check.TIMINGS if missing else ["dense"], missing)
    dense = figures["dense"]
    for name in ("top_k_and_top_p", "top_p", "penalties", "masks"):
        assert dense[f"chain_15_{name}"]["drafts_per_round"] == 15
    if not missing:
        assert dense["chain_15_grammar"]["drafts_per_round"] > 7
        return
    assert "llguidance" in dense["chain_15_grammar"]
    assert figures["head"]["tree_22"]["tokens_per_round"] == 8
    assert figures["tensor-parallel"]["start_up"]["ranks"] == 2
    assert set(figures["attention"]["context_32"]) == {"triton_ms", "torch_ms"}
    assert "compiled_step_ms" in figures["transformers"]
    assert [ratio["met"] for ratio in compared if ratio["goal"] == "0"] == [True, True]


@pytest.mark.long
@pytest.mark.parametrize("architecture", [86, 90])
@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_real_sizes_on_a_card_that_runs_nothing(name, architecture, monkeypatch):
    """Its batches must fit what the loader leaves of a 24 GiB card, too."""
    monkeypatch.setattr(timings, "random_weights", absent)
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    with on_noting_card(architecture, warm_up=False) as card:
        monkeypatch.setattr(timings, "DEVICE", card.device)
        figures = dict(timings.STAGES[name](False))
    assert "bfloat16 on cuda" in figures["start_up"]["backend"]
    assert figures["tree_22"]["drafts_per_round"] == 22
    assert figures["share_of_bandwidth"] > 0
    assert name == "hybrid" or figures["chain_7_32_requests"]["drafts_per_round"] == 7


@pytest.fixture
def bench():
    """Engines with no weights, whose prompts outrun the drafter. Each step takes a second."""
    with (card := Card(90, "cpu")).installed():
        timer, ticks = Timer(card), iter(range(10**6))
        link = LocalLink(DrafterEngine(timer.blocks))
        yield Bench(timer.engine, link, context=256, steps=3, clock=ticks.__next__)


def test_throughput_counts_what_a_whole_batch_produced(bench, monkeypatch):
    steps, step = [], bench.engine.step
    monkeypatch.setattr(bench.engine, "step", lambda: steps.append(step()) or steps[-1])
    figures = bench.rounds(Batch("chain", 7, requests=32))
    assert any(0 < sum(bool(commit.round) for commit in commits) < 32 for commits in steps)
    timed = [commit for commits in steps[-3:] for commit in commits]
    assert [len(commit.round.tokens) for commit in timed] == [7] * 3 * 32
    assert figures["tokens_per_second"] == round(sum(len(each.tokens) for each in timed) / 3, 1)


def test_a_dead_drafter_gives_no_figure(bench):
    bench.link.close()
    with pytest.raises(RuntimeError, match="never had a round together"):
        bench.rounds(Batch("chain", 7))


def test_a_grammar_keeps_its_drafts(bench):
    figures = bench.rounds(Batch("chain", 15, logits_processor=inside_a_string(VOCAB_SIZE)))
    assert figures["drafts_per_round"] > 12


def test_goals():
    def stage(plain, chain, parted):
        timings = {"plain": {"ms": plain}, "chain_15": {"ms": chain}}
        return timings | {"share_of_bandwidth": 0.7, "texts_parting": {"parted": {"tree": parted}}}

    stages = {"dense": stage(8, 10, 2), "split": stage(8, 12, 0), "hybrid": {"skipped": "no room"}}
    found = ratios(stages | {"dense-deterministic": stage(10, 11, 1)})
    assert [(ratio.value, ratio.met) for ratio in found] == [
        *((1.25, True), (1.5, False), (0.7, False)),
        *((1.25, None), (1.1, None), (2, None), (1, False)),
    ]


def test_it_goes_on_past_a_failure(tmp_path, monkeypatch):
    outcomes = iter([{"status": "failed"}, {"status": "out of time"}, {"status": "ok"}])
    monkeypatch.setattr(gpu_check, "run", lambda *_: next(outcomes))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    stages = ["test_delta", "dense", "split"]
    monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path / "out.json"), "--only", *stages])
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main()
    recorded = json.loads((tmp_path / "out.json").read_text())["stages"]
    assert [recorded[name]["status"] for name in stages] == ["failed", "out of time", "ok"]


def test_a_stage_is_stopped_at_its_limit():
    assert gpu_check.run(["-c", "import time; time.sleep(60)"], 0.1)["status"] == "out of time"


@pytest.mark.long
def test_a_stage_of_tests(tmp_path):
    outcome = gpu_check.run_tests("test_delta", tmp_path / "report", 300)
    assert (outcome["status"], outcome["faults"]) == ("ok", {})
    assert outcome["passed"] > 3
