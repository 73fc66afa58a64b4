"""The drafter's projection on the target: the same drafts from a fraction of the bytes."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch

from paceline import PacelineError, Settings
from paceline.loading.described import describe_models
from paceline.loading.engines import load_drafter, load_target
from paceline.loading.placement import placed
from paceline.loading.planning import Setup
from paceline_kernels.formats import dense, from_q8, to_q8
from paceline_workers.link.client import SocketLink
from paceline_workers.link.messages import DraftRequest, Update
from paceline_workers.link.server import DraftServer
from paceline_workers.link.wire import encode
from paceline_workers.requests import Request
from tests.cluster.loading.test_plan import GIB, write_pair
from tests.support import (
    DSPARK,
    GOLDEN,
    GREEDY,
    PROMPT,
    STEPWISE,
    TINY,
    chain,
    finish,
    rounds_of,
    run,
    tokens_of,
    tree,
)
from tools.gpu_check.loading import random_weights

REQUEST = Request("a", PROMPT, 64)
DRAFTERS = [
    *(GOLDEN / "drafters" / name for name in ("deepspec_dspark", "zlab_dflash", "laguna")),
    *sorted(STEPWISE.glob("eagle3_*")),
]


@contextmanager
def split(link_features, **values):
    """A target, and a function that links it to its drafter."""
    usual = {"model": TINY, "drafter": DSPARK, "dtype": "float32", "max_model_len": 256}
    settings = Settings(**usual | values, link_features=link_features, max_num_seqs=2)
    models = describe_models(settings, make=random_weights)
    with closing(DraftServer(load_drafter(settings, models, 0), "127.0.0.1")) as server:
        yield load_target(settings, models, 0), lambda: SocketLink(server.lease("target"), 60)


@pytest.mark.parametrize("drafter", DRAFTERS, ids=lambda path: path.name)
def test_projecting_changes_no_draft_and_eight_bits_few(drafter):
    rounds, drafts = {}, {}
    for form in ("taps", "projected", "q8_0"):
        with split(form, drafter=str(drafter)) as (engine, link):
            commits = run(engine, REQUEST, chain(3), link())
        assert tokens_of(commits) == GREEDY
        rounds[form] = rounds_of(commits)
        drafts[form] = {each.start: tuple(each.tokens[:1]) for each in rounds_of(commits)}
    assert any(drafts["taps"].values())
    assert rounds["projected"] == rounds["taps"]
    assert len(drafts["q8_0"].items() & drafts["taps"].items()) >= 0.9 * len(drafts["taps"])


def test_the_store_serves_a_later_drafter_and_a_cached_prefix():
    request = Request("a", PROMPT * 5, 40)
    with split("q8_0") as (engine, link):
        expected = rounds_of(run(engine, request, tree(7), link()))
        engine.add(request, tree(7), first := link())
        commits = [each for _ in range(4) for each in engine.step()]
        first.close(), engine.attach("a", link())
        commits += finish(engine)["a"]
    assert commits[0].cached_tokens
    assert rounds_of(commits) == expected


def test_rows_of_eight_bits_decode_as_gguf_says():
    rows = to_q8(torch.randn(5, 96) * torch.logspace(-2, 5, 96))
    assert torch.equal(from_q8(rows.data[1:]), dense(rows)[1:])


@pytest.mark.parametrize(("columns", "dtype"), [(192, torch.float32), (64, torch.uint8)])
def test_rows_of_another_width_are_refused(columns, dtype):
    settings = Settings(model=TINY, drafter=DSPARK, link_features="q8_0")
    drafter = load_drafter(settings, describe_models(settings), 0)
    request = DraftRequest(1, [], [Update("a", [1, 2], 1, None)], torch.zeros(1, columns).to(dtype))
    with pytest.raises(ValueError, match="not those of the updates"):
        drafter.accept("target", request)


@pytest.mark.parametrize(
    ("values", "gpus", "expected"),
    [
        ({}, 2, "q8_0"),
        ({"target_gpus": 1}, 0, "q8_0"),
        ({}, 0, "taps"),
        ({}, 1, "taps"),
        ({"dtype": "float32"}, 2, "taps"),
        ({"drafter": "lookup"}, 2, "taps"),
        ({"learn": "folder"}, 2, "taps"),
        ({"link_features": "projected"}, 1, "projected"),
    ],
)
def test_auto_is_thin_between_gpus(values, gpus, expected):
    settings = Settings(**{"model": TINY, "drafter": DSPARK} | values)
    models = describe_models(settings.model_copy(update={"learn": None}))
    assert placed(settings, models, gpus).link_features == expected


@pytest.mark.parametrize(
    ("values", "width", "cause"),
    [
        ({"placement": "colocated"}, 64, "has no link"),
        ({"learn": "folder"}, 64, "needs the taps"),
        ({}, 0, "only block drafters and EAGLE-3"),
        ({}, 48, "not a multiple of 32"),
    ],
)
def test_a_thin_link_that_cannot_be_had_is_refused(values, width, cause):
    models = replace(describe_models(Settings(model=TINY, drafter=DSPARK)), projected_width=width)
    with pytest.raises(PacelineError, match=f"link_features is q8_0, but .*{cause}"):
        placed(Settings(link_features="q8_0", **values), models, 2)


def test_the_plan_moves_the_projection_and_shrinks_the_store(tmp_path):
    target, drafter = write_pair(tmp_path, "Qwen3-8B")
    settings = [Settings(model=target, drafter=drafter, link_features=f) for f in ("taps", "auto")]
    wide, thin = (Setup(each, describe_models(each), 2, 80 * GIB).plan() for each in settings)
    assert [each.host_bytes / each.cache_tokens for each in (wide, thin)] == [40_960, 4352]
    assert thin.card_bytes["the drafter's projection"] == 160 * 2**20
    weights = [each.drafter_card_bytes["the drafter's weights"] for each in (wide, thin)]
    assert weights[0] - weights[1] == 85 * 2**20


@pytest.mark.long
def test_the_bytes_on_the_link_at_qwen3_8b_s_width(tmp_path):
    """Five taps of 4,096, in models that are otherwise cut down."""
    small = {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    target, drafter = write_pair(
        tmp_path, "Qwen3-8B", small, **small, num_hidden_layers=6, vocab_size=512, eos_token_id=0
    )
    sent = dict.fromkeys(("taps", "projected", "q8_0"), 0)
    for form in sent:
        with split(form, model=target, drafter=drafter, dtype="auto") as (engine, linked):
            link = linked()

            def counted(message, form=form, send=link.send):
                sent[form] += sum(map(len, encode(message)))
                send(message)

            link.send = counted
            run(engine, Request("a", range(200), 50), tree(7), link)
    print(sent)
    assert sent["taps"] / sent["projected"] == pytest.approx(5, rel=0.01)
    assert sent["taps"] / sent["q8_0"] == pytest.approx(9.4, rel=0.01)
