"""Drafters against the numbers of their authors' code."""

import pytest
import torch
from safetensors.torch import load_file

from paceline_kernels.layout import Layout, Segment
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.drafters import open_drafter
from paceline_workers.checkpoints.drafters.writer import write_gguf
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.drafter.ranking import Ranking
from paceline_workers.drafter.tree import grow_tree
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask
from paceline_workers.requests import Request, Sampling
from paceline_workers.target.verifier import Job
from tests.support import (
    GOLDEN,
    GREEDY,
    PROMPT,
    backend,
    block_drafter,
    chain,
    drafter_engine,
    finish,
    rounds_of,
    run,
    target_engine,
    tokens_of,
    tree,
    wanted,
)
from tests.workers.goldens import check_numbers, check_rounds, read

# Each source, the case whose numbers it must give, and what the user has to say about it.
CASES = {
    str(next(folder.glob("*.gguf"), folder).relative_to(GOLDEN)): (folder.name, {})
    for folder in sorted((GOLDEN / "drafters").iterdir())
} | {
    f"gguf/{name}": (facts["same_as"], {"mask_token_id": facts.get("with_mask_token_id")})
    for name, facts in read("gguf", "index.json").items()
    if "same_as" in facts
}
assert len(CASES) == 16 + 11


@pytest.mark.parametrize(
    "how",
    [
        "as it is",
        *(pytest.param(how, marks=pytest.mark.slow) for how in ("on the reference", "converted")),
    ],
)
@pytest.mark.parametrize("source", CASES)
def test_numbers_and_rounds(source, how, tmp_path):
    (case, overrides), path = CASES[source], GOLDEN / source
    if how == "converted":
        checkpoint = open_drafter(str(path), None, Overrides(**overrides))
        path, overrides = tmp_path / "converted.gguf", {}
        write_gguf(path, checkpoint, case, "bf16")
    on = Backend(torch.device("cpu"), torch.float32) if how == "on the reference" else None
    if "q8_0" not in source:
        check_numbers(block_drafter(path, on=on, **overrides), case)
    check_rounds(block_drafter(path, on=on, **overrides), case)


@pytest.mark.parametrize("source", [source for source in CASES if source.startswith("drafters")])
def test_trees_and_samples_keep_the_text(source):
    link = LocalLink(drafter_engine(GOLDEN / source))
    engine = target_engine(link.engine.proposer.model.config.taps)
    for sampling in (Sampling(), Sampling(temperature=0.1, seed=5)):
        plain = tokens_of(run(engine, Request("plain", PROMPT, 24, sampling)))
        for name, plan in {"chain": chain(5), "tree": tree(12), "wide": tree(40)}.items():
            engine.add(Request(name, PROMPT, 24, sampling), plan, link)
        for commits in finish(engine).values():
            assert tokens_of(commits) == plain
            assert len(rounds_of(commits)) < 23


@pytest.mark.parametrize(
    "case", read("ddtree", "build.json"), ids=lambda c: f"{c['logits']}-{c['budget']}"
)
def test_ddtree_shapes(case):
    logits = load_file(GOLDEN / "ddtree" / "logits.safetensors")[case["logits"]]
    ranked = [Ranking(backend(), None).top_of_row(row, 0, 0, case["budget"]) for row in logits]
    draft = grow_tree(
        lambda path, *_: ranked[len(path)], Ask(True, case["budget"], len(logits), (), 0, 0)
    )
    assert draft == (case["tokens"], case["parents"])
    if "visible" in case:
        visible = Layout([Segment([0] * 9, 0, draft.parents)], torch.device("cpu")).ancestors(0)
        assert ["".join(map(str, row)) for row in visible.int().tolist()] == case["visible"]


@pytest.mark.parametrize(
    "case", read("ddtree", "build.json"), ids=lambda c: f"{c['logits']}-{c['budget']}"
)
def test_ddtree_walks(case):
    verifier = target_engine().verifier
    job = Job([0, *case["tokens"]], Segment([], 1, case["parents"]), Sampling())
    for walk in case["walks"]:
        logits = torch.nn.functional.one_hot(torch.tensor(walk["target_choice"])).float()
        path, tokens, _ = verifier.walk(job, logits)
        assert (path, tokens[-1]) == (walk["path"], walk["next_token"])


@pytest.mark.parametrize(
    "case", read("ddtree", "generate.json"), ids=lambda case: str(case["budget"])
)
def test_ddtree_rounds(case):
    link = LocalLink(drafter_engine(GOLDEN / "drafters" / case["drafter"]))
    commits = run(target_engine(), Request("a", PROMPT, 64), tree(case["budget"]), link)
    assert tokens_of(commits) == GREEDY
    ours = rounds_of(commits)[: len(case["rounds"])]
    assert [(r.start, r.tokens, r.parents, r.accepted) for r in ours] == [
        (r["start"], r["tokens"], r["parents"], len(r["path"]) - 1) for r in case["rounds"]
    ]


@pytest.mark.parametrize("case", ["deepspec_dspark_rnn", "domino"])
def test_each_tree_node_is_scored_given_its_own_path(case):
    """With a recurrent head, it must not matter which other nodes were expanded, if any."""
    drafter = block_drafter(GOLDEN / "drafters" / case)
    features = load_file(GOLDEN / "drafters" / case / "expected.safetensors")["features"]
    request = wanted(drafter, features[:13], GREEDY[0], Ask(True, 7, 7, (), 0, 0))
    alone, crowded = drafter.propose([request] * 2)
    for path in [(), (5,), (9,), (9, 6)]:
        crowded.guesses(path)
    assert crowded.guesses((5, 6)) == alone.guesses((5, 6)) != crowded.guesses((9, 6))
