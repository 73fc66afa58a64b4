"""From settings to models, back ends and GPUs."""

import math

import pytest
import torch

from paceline import PacelineError, Settings
from paceline.config import read_settings
from paceline.frontend.preflight import resolve_models
from paceline.loading import backends, engines
from paceline.loading.models import Models
from paceline.loading.placement import check_gpus, gpu_shares, placed
from paceline_kernels import select
from paceline_workers.drafter.block.device import DeviceDrafter
from paceline_workers.link.local import LocalLink
from paceline_workers.requests import Request
from paceline_workers.target.costs import measure_step_costs
from paceline_workers.target.device_verifier import DeviceVerifier
from tests.support import (
    DSPARK,
    GOLDEN,
    GREEDY,
    PROMPT,
    ROOT,
    TINY,
    rounds_of,
    run,
    tiny_target,
    tokens_of,
    tree,
)
from tools import settings_page

PAIR = Models("name", "target", "drafter", False, (1,), 64, {})


def load(**values):
    settings = Settings(model=TINY, **values)
    return engines.load_target(settings, resolve_models(settings), gpu_share=0)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"max_num_seq": 1}, "'max_num_seq' is not a setting; the nearest is 'max_num_seqs'"),
        ({"tensor_parallel_size": 3}, "3 does not divide this model's vocab_size of 272"),
        ({"tensor_parallel_size": 8}, "8 does not divide this model's num_attention_heads of 4"),
        ({"attention_backend": "flash"}, "attention_backend flash needs a GPU"),
        ({"attention_backend": "flash", "deterministic": True}, "sums depend on the batch"),
        ({"drafter_quantization": "q8_0"}, "there is no draft model"),
        ({"gpu_memory_utilization": 0.5}, "gpu_memory_utilization 0.5 needs a GPU"),
        ({"placement": "colocated", "drafters": 2}, "placement is colocated"),
        ({"drafter": "none", "drafter_gpus": 0.5}, "drafter is none"),
        ({"max_model_len": 513}, "allows 512"),
        ({"drafter": "none+lookup"}, "must follow a drafter, as in default"),
        ({"kv_cache_memory_bytes": 1000}, "lower max_model_len"),
        ({"kv_cache_memory_bytes": 2**50, "max_num_seqs": 2**40}, "more than the"),
    ],
)
def test_refused_settings(values, cause):
    with pytest.raises(PacelineError, match=cause):
        load(**read_settings(values).model_dump(exclude_unset=True))


@pytest.mark.parametrize(
    ("drafter", "expected"),
    [
        (None, (None, True)),
        ("default", (None, True)),
        ("lookup", (None, True)),
        ("none", (None, False)),
        (DSPARK, (DSPARK, False)),
        (f"{DSPARK}+lookup", (DSPARK, True)),
    ],
)
def test_drafter_names(drafter, expected):
    models = resolve_models(Settings(model=TINY, drafter=drafter))
    assert (models.draft_model, "lookup" in models.sources) == expected


@pytest.mark.skipif(not select.has_native_core(), reason="the native core is not built")
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, (torch.float16, True)),
        ({"dtype": "float32"}, (torch.float32, False)),
        ({"quantization": "none"}, (torch.float32, False)),
        ({"dtype": "bfloat16"}, (torch.bfloat16, False)),
        ({"dtype": "float32", "quantization": "q8_0"}, (torch.float32, True)),
    ],
)
def test_cpu_precision(values, expected):
    backend = load(**values).model.backend
    assert (backend.dtype, backend.quantized) == expected


def test_without_the_native_core_the_reference_runs(monkeypatch, caplog):
    for module in (select, backends):
        monkeypatch.setattr(module, "has_native_core", lambda: False)
    assert tokens_of(run(load(), Request("a", PROMPT, 16))) == GREEDY[:16]
    assert "native CPU core is not built" in caplog.text
    with pytest.raises(PacelineError, match="deterministic needs the native core"):
        load(deterministic=True)


def test_gpu_shares():
    assert gpu_shares(Settings(), PAIR, gpus=0) == (0, 0)
    assert gpu_shares(Settings(), PAIR, gpus=1) == (0.75, 0.25)
    assert gpu_shares(Settings(targets=3), PAIR, gpus=4) == (1, 1)
    assert gpu_shares(Settings(placement="colocated"), PAIR, gpus=1) == (1, 0)
    assert gpu_shares(Settings(target_gpus=0.5, drafter_gpus=0), PAIR, gpus=1) == (0.5, 0)


@pytest.mark.parametrize("gpus", [1, 2, 3, 8])
def test_every_replica_fits_on_a_card(gpus):
    for targets in range(1, 10):
        for drafters in range(1, 5):
            target, drafter = gpu_shares(Settings(targets=targets, drafters=drafters), PAIR, gpus)
            if gpus > targets:
                assert (target, math.floor(1 / drafter) * (gpus - targets) >= drafters) == (1, True)
            else:
                assert math.ceil(targets / gpus) * target + drafters * drafter <= 1.0001


def test_each_rank_has_a_card_of_its_own():
    assert gpu_shares(Settings(tensor_parallel_size=2), PAIR, gpus=2) == (0.75, 0.25)
    assert gpu_shares(Settings(tensor_parallel_size=2, targets=2), PAIR, gpus=5) == (1, 1)
    with pytest.raises(PacelineError, match="each of the 2 ranks needs a GPU of its own"):
        gpu_shares(Settings(tensor_parallel_size=2), PAIR, gpus=1)


@pytest.mark.parametrize(
    ("values", "gpus", "expected"),
    [
        ({}, 0, "split"),
        ({}, 1, "colocated"),
        ({}, 2, "split"),
        ({"attention_backend": "triton"}, 0, "colocated"),
        ({"targets": 2}, 2, "colocated"),
        ({"tensor_parallel_size": 2}, 2, "colocated"),
        ({"drafters": 1}, 1, "split"),
        ({"max_drafters": 2}, 1, "split"),
        ({"drafter_gpus": 0}, 1, "split"),
        ({"target_gpus": 0}, 1, "split"),
        ({"placement": "split"}, 1, "split"),
        ({"placement": "colocated"}, 0, "colocated"),
    ],
)
def test_auto_colocates_on_a_shared_card(values, gpus, expected):
    assert placed(Settings(**values), PAIR, gpus).placement == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, (False, True)),
        ({"dtype": "float16"}, (False, True)),
        ({"dtype": "float32"}, (False, False)),
        ({"quantization": "none"}, (False, False)),
        ({"quantization": "none", "drafter_quantization": "q8_0"}, (False, True)),
        ({"quantization": "q8_0", "drafter_quantization": "none"}, (True, False)),
    ],
)
def test_what_a_gpu_quantises(values, expected):
    stack, card = tiny_target().config.stack, backends.Card(2**30, runs=False)
    kinds = backends.target_backend, backends.drafter_backend
    assert tuple(kind(Settings(**values), stack, 1, card).quantized for kind in kinds) == expected


@pytest.mark.parametrize("name", ["zlab_dflash", "domino", "deepspec_dspark", "speculators_dflash"])
def test_a_drafter_that_shares_the_target_s_tables_drafts_the_same(name):
    settings = Settings(model=TINY, drafter=str(GOLDEN / "drafters" / name), dtype="float32")
    models = resolve_models(settings)
    target, beside = engines.load_colocated(settings, models, gpu_share=0)
    shared, alone = (
        rounds_of(run(target, Request("a", PROMPT, 16), tree(7), LocalLink(drafter)))
        for drafter in (beside, engines.load_drafter(settings, models, gpu_share=0))
    )
    assert shared == alone


def test_shares_that_cannot_fit_are_refused():
    check_gpus(Settings(target_gpus=1, drafter_gpus=0), PAIR, gpus=1)
    for share, gpus in ((0.9, 1), (0.5, 0)):
        with pytest.raises(PacelineError, match=f"do not fit on {gpus}"):
            check_gpus(Settings(target_gpus=share, placement="split"), PAIR, gpus)


def test_local_paths_are_pinned_for_replicas(monkeypatch):
    monkeypatch.setenv("HOME", str(GOLDEN))
    monkeypatch.chdir(GOLDEN)
    models = resolve_models(Settings(model="~/target", drafter="drafters/deepspec_dspark"))
    assert (models.name, models.target, models.draft_model) == ("~/target", TINY, DSPARK)


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == settings_page.page()


@pytest.mark.slow
def test_the_interpreter_runs_the_device_s_engines_on_a_cpu(monkeypatch):
    pytest.importorskip("triton", reason="Triton is only installed on Linux")
    values = {"attention_backend": "triton", "deterministic": True}
    settings = Settings(model=TINY, drafter=DSPARK, max_model_len=64, max_num_seqs=1, **values)
    models = resolve_models(settings)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(PacelineError, match=r"triton needs a GPU.*TRITON_INTERPRET=1"):
        engines.load_colocated(settings, models, gpu_share=0)
    monkeypatch.undo()
    if not torch.cuda.is_available():
        target, drafter = engines.load_colocated(settings, models)
        assert (type(target.verifier), type(drafter.proposer)) == (DeviceVerifier, DeviceDrafter)
        assert target.model.backend.dtype == torch.float32
        timed = []  # A step takes it seconds, so the usual curve would take hours.
        monkeypatch.setattr(target.verifier, "verify", timed.append)
        assert (len(measure_step_costs(target.verifier).steps), len(timed)) == (5, 1)
