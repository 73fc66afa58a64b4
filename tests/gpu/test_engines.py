"""The goldens through both engines on Triton, with graphs on. The interpreter gets fewer."""

import multiprocessing

import pytest
import torch
from safetensors.torch import load_file

from paceline_kernels.layout import Layout, Segment, chain
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.drafter.block.device import DeviceDrafter
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.drafter.tree import grow_tree
from paceline_workers.link.client import SocketLink
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask
from paceline_workers.link.server import DraftServer
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Request, Sampling
from paceline_workers.target.device_verifier import DeviceVerifier
from paceline_workers.target.engine import TargetEngine
from tests import support
from tests.gpu.device import DEVICE, HALF, LONG_IF_INTERPRETED, ON_GPU, REFERENCE, triton
from tests.gpu.stories import sum_dots_in_order
from tests.support import DSPARK, GOLDEN, GREEDY, PROMPT, TARGETS, rounds_of, run, tokens_of
from tests.workers.goldens import read

CASES = sorted(folder.name for folder in (GOLDEN / "drafters").iterdir())
FILES = [str(path.relative_to(TARGETS)) for path in sorted(TARGETS.glob("*/*.gguf"))]


def drafter_of(case, on):
    folder = GOLDEN / "drafters" / case
    return support.block_drafter(next(folder.glob("*.gguf"), folder), on=on)


def engine_of(target, taps=(), graphs=True):
    model = TargetModel(target, triton(), 512, 64, taps, state_slots=4)
    return TargetEngine(DeviceVerifier(model, graphs), chunk_rows=64)


def check_golden_rounds(engine, link, case, count):
    steps = read("drafters", case, "expected.json")["steps"]
    engine.add(Request("a", PROMPT, 64), support.chain(15), link)
    commits = [commit for _ in range(1 + count) for commit in engine.step()]
    assert tokens_of(commits) == GREEDY[: len(tokens_of(commits))]
    assert [(each.tokens, each.accepted) for each in rounds_of(commits)] == [
        (step["draft_tokens"], step["accepted"]) for step in steps[:count]
    ]


@pytest.mark.parametrize("case", CASES if ON_GPU else ["deepspec_dspark"])
def test_golden_rounds(case):
    drafter = DeviceDrafter(drafter_of(case, triton()).model, graphs=True)
    engine = engine_of(support.tiny_target(), drafter.model.config.taps)
    engine.verifier.warm_up(), drafter.warm_up()
    check_golden_rounds(engine, LocalLink(DrafterEngine(drafter)), case, 6 if ON_GPU else 3)


def test_ddtree_rounds():
    case = read("ddtree", "generate.json")[0]
    drafter = DeviceDrafter(drafter_of(case["drafter"], triton()).model, graphs=True)
    engine, rounds = (
        engine_of(support.tiny_target(), (1, 3, 4)),
        case["rounds"][: None if ON_GPU else 3],
    )
    engine.add(
        Request("a", PROMPT, 64),
        support.tree(case["budget"]),
        LocalLink(DrafterEngine(drafter)),
    )
    ours = rounds_of([commit for _ in range(1 + len(rounds)) for commit in engine.step()])
    assert [(r.tokens, r.parents, r.accepted) for r in ours] == [
        (r["tokens"], r["parents"], len(r["path"]) - 1) for r in rounds
    ]


@pytest.mark.parametrize(
    ("case", "graphs"),
    [
        ("deepspec_dspark_rnn", True),
        ("lucebox_domino", True),
        ("zlab_dflash2", True),
        ("speculators_dspark_legacy", False),
        ("laguna", True),
    ],
)
def test_the_beam_grows_the_trees_that_the_host_does(case, graphs):
    features, trees = load_file(GOLDEN / "drafters" / case / "expected.safetensors")["features"], []
    asks = [
        Ask(True, 7, 9, (), 0, 0),
        Ask(True, 5, 9, (0.01,) * 5, 0.7, 3),
        Ask(False, 8, 9, (), 0, 0),
    ]
    for drafter in (
        DeviceDrafter(drafter_of(case, triton()).model, graphs),
        drafter_of(case, REFERENCE),
    ):
        requests = [
            support.wanted(drafter, features[: 13 - n], GREEDY[n], ask)
            for n, ask in enumerate(asks)
        ]
        sources = [
            lambda path, *_, each=each: each.guesses(path) for each in drafter.propose(requests)
        ]
        trees.append(list(map(grow_tree, sources, asks)))
    assert trees[0] == trees[1]


@pytest.mark.parametrize("name", FILES if ON_GPU else ["qwen35-q4km/model-Q4_K_M.gguf"])
def test_logits(name):
    expected = load_file((TARGETS / name).parent / "expected.safetensors")
    model, rows = (
        TargetModel(open_target(str(TARGETS / name)), triton(), 64, 4),
        47 if ON_GPU else 9,
    )
    layout = Layout([Segment([2, 0, 1], 0, chain(rows), settled=True)], DEVICE)
    logits = model.logits(model.forward(expected["input_ids"][:rows].to(DEVICE), layout)[0])
    torch.testing.assert_close(logits.cpu(), expected["logits"][:rows], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "sampling"),
    [
        ("qwen35moe/hf", Sampling(0.8, top_k=20, top_p=0.9, seed=1)),
        ("laguna/hf", Sampling(1.0, seed=2)),
        ("llama/hf", Sampling(logit_bias={7: 3.0})),
    ],
)
def test_a_tree_beside_plain_rows_keeps_the_text(name, sampling):
    target, count = open_target(str(TARGETS / name)), 60 if ON_GPU else 9
    requests = [Request("tree", PROMPT[:9], count, sampling), Request("plain", PROMPT[:2], 3)]
    host = support.target_engine((), on=REFERENCE, target=target)
    plain = {request.id: tokens_of(run(host, request)) for request in requests}
    engine = engine_of(target)
    engine.add(requests[0], support.tree(4), support.ReplayLink(PROMPT[:9] + plain["tree"]))
    engine.add(requests[1], support.OFF)
    assert {key: tokens_of(each) for key, each in support.finish(engine).items()} == plain


def serve_drafts(pipe):
    drafter = DeviceDrafter(support.block_drafter(DSPARK, on=triton()).model, graphs=True)
    drafter.warm_up()
    pipe.send(DraftServer(DrafterEngine(drafter), "127.0.0.1").lease("test"))
    pipe.recv()


@pytest.mark.skipif(not ON_GPU, reason="without a GPU, tests/workers covers the link")
def test_the_link_between_two_processes():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve_drafts, args=[theirs], daemon=True)
    process.start()
    theirs.close()
    engine = engine_of(support.tiny_target(), (1, 3, 4))
    check_golden_rounds(engine, SocketLink(ours.recv(), timeout=60), "deepspec_dspark", 6)
    ours.send(None)
    process.join()


@pytest.mark.parametrize("graphs", [True, False])
def test_log_probabilities_and_penalties(graphs):
    request = Request("a", PROMPT, 4, Sampling(presence_penalty=2), logprobs=0)
    plain = run(support.target_engine(()), request)
    link = support.ReplayLink(PROMPT + tokens_of(plain) * 2)
    drafted = run(engine_of(support.tiny_target(), (), graphs), request, support.tree(3), link)
    ours, theirs = ([s.chosen for c in commits for s in c.logprobs] for commits in (drafted, plain))
    assert (len(ours), ours) == (4, pytest.approx(theirs, abs=1e-3))


@pytest.mark.parametrize(
    "name", ["llama/hf", pytest.param("qwen35moe/hf", marks=LONG_IF_INTERPRETED)]
)
def test_deterministic_sums_give_the_same_bits_with_drafts_and_neighbours(name, monkeypatch):
    sum_dots_in_order(monkeypatch)
    model = TargetModel(
        open_target(str(TARGETS / name)), triton(HALF, deterministic=True), 64, 8, state_slots=2
    )
    engine = TargetEngine(DeviceVerifier(model, graphs=True), chunk_rows=64, max_cached=0)
    request = Request("a", PROMPT[:3], 40 if ON_GPU else 4, Sampling(1.0, 20, 0.9), logprobs=2)
    plain = run(engine, request)
    engine.add(Request("neighbour", PROMPT[5:9], 2), support.OFF)
    link = support.ReplayLink(PROMPT[:3] + tokens_of(plain) * 2)
    drafted = run(engine, request, support.tree(4), link)
    assert len(drafted) < len(plain)
    ours, theirs = ([s for c in commits for s in c.logprobs] for commits in (drafted, plain))
    assert (tokens_of(drafted), ours) == (tokens_of(plain), theirs)
