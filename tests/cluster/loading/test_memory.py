"""What engines hold, and how a card's memory is shared out. Cards are described, not present."""

import json

import pytest
import torch

from paceline import PacelineError, Settings
from paceline.frontend.preflight import resolve_models
from paceline.loading import capacity, engines
from paceline.loading.backends import Card
from paceline.loading.blueprints import target_blueprint
from paceline.loading.described import describe_models
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.targets.shapes_only import PUBLISHED
from paceline_workers.models.memory import MemoryPlan
from tests.cluster.harness import Server
from tests.support import DSPARK, TINY

GIB = 2**30


@pytest.fixture
def published(tmp_path):
    def write(name, **changes):
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(PUBLISHED[name] | changes))
        return str(path)

    return write


def capacity_on(gib, share=1.0, weights=None, **values):
    settings, card = Settings(**values), Card(int(gib * GIB), runs=False)
    models = describe_models(settings, weights)
    return target_blueprint(settings, models, share, card, colocated=True).capacity


def test_a_cache_is_what_a_card_has_left(published):
    values = {"model": published("Qwen3.6-27B"), "max_model_len": 8192}
    usual, less = (capacity_on(80, gpu_memory_utilization=each, **values) for each in (0.9, 0.8))
    assert sum(usual.uses.values()) / GIB == pytest.approx(72, abs=0.01)
    assert (usual.uses["the cache"] - less.uses["the cache"]) / GIB == pytest.approx(8, abs=0.01)
    with pytest.raises(PacelineError, match=r"50\.10 GiB for weights.* only 48\.00 GiB of .* 80"):
        capacity_on(80, 0.75, gpu_memory_utilization=0.8, **values)


def test_what_others_hold_on_a_card_counts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 4 * GIB)
    settings = Settings(gpu_memory_utilization=0.5)
    backend = Backend(torch.device("cuda"), torch.bfloat16)
    for free, allowed in ((70, 36), (30, 29.1)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda free=free: (free * GIB, 80 * GIB))
        assert capacity.find_room(settings, backend, 1, None).device == int(allowed * GIB)


def test_the_context_is_the_longest_that_fits_unless_it_is_given(published):
    model = published("Qwen3-8B")
    assert capacity_on(80, model=model).positions == 40_960
    longest = capacity_on(22, model=model).positions
    assert capacity_on(22, model=model, max_model_len=longest).positions == longest < 40_960
    with pytest.raises(PacelineError, match=f"for one request of {longest + 16} tokens"):
        capacity_on(22, model=model, max_model_len=longest + 16)
    with pytest.raises(PacelineError, match="for one request of 1024 tokens"):
        capacity_on(16, model=model)


def test_a_context_that_is_cut_leaves_state_slots_for_a_recurrent_model(published):
    cut = capacity_on(32, model=published("Qwen3.6-27B"), weights="Q4_K_M")
    assert (cut.positions < 262_144, cut.state_slots > 4, cut.snapshots > 1) == (True, True, True)


@pytest.mark.parametrize(("stated", "limited"), [("4096\n", True), ("max\n", False)])
def test_a_container_s_memory_limit_counts(monkeypatch, tmp_path, stated, limited):
    (tmp_path / "memory.max").write_text(stated)
    monkeypatch.setattr(capacity, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    assert (capacity.host_bytes() == 4096) == limited


def test_the_size_of_the_target_s_cache_also_bounds_the_drafter_s_prefixes():
    settings = Settings(model=TINY, drafter=DSPARK, kv_cache_memory_bytes=2**22)
    blocks = engines.load_drafter(settings, resolve_models(settings), gpu_share=0).proposer
    page_bytes = MemoryPlan(blocks.model.config.stack, positions=0).page_bytes(2)
    assert 0 < blocks.contexts.pool.max_cached * page_bytes <= 2**22 / 8


def test_a_target_keeps_to_its_own_context_whatever_the_front_end_allows():
    with Server(model=TINY, drafter="none", dtype="float32", max_model_len=32) as server:
        server.frontend.set_length(64)
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 64
        body = {"max_tokens": 20, "ignore_eos": True}
        cut, refused = (
            server.http.post("/v1/completions", json=body | {"prompt": [1] * count})
            for count in (30, 32)
        )
    assert cut.json()["usage"]["total_tokens"] == 32
    assert (refused.status_code, "context of 32" in refused.text) == (400, True)
