"""Drafters against the numbers of their authors' code."""

import json

import pytest
import torch
from safetensors.torch import load_file

from paceline_kernels.layout import Layout, Segment
from paceline_kernels.reference import Backend
from paceline_workers.drafter.block import Context
from paceline_workers.drafter.tree import Guess, grow_tree
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask, Draft
from paceline_workers.requests import Request
from paceline_workers.target.sequence import Sequence
from tests.support import (
    GOLDEN,
    GREEDY,
    PROMPT,
    backend,
    block_drafter,
    chain,
    drafter_engine,
    rounds_of,
    run,
    target_engine,
    tokens_of,
    tree,
)

FOLDERS = ["zlab_dflash", "zlab_dflash_swa", "zlab_dflash_yarn", "deepspec_dflash"]
FOLDERS += ["deepspec_dspark", "deepspec_dspark_gated", "deepspec_dspark_rnn"]
CASES = {f"drafters/{name}": name for name in FOLDERS} | {
    "gguf/llamacpp_dflash.gguf": "zlab_dflash",
    "gguf/llamacpp_dflash_swa.gguf": "zlab_dflash_swa",
    "gguf/llamacpp_dflash_yarn.gguf": "zlab_dflash_yarn",
    "gguf/llamacpp_dflash_row0.gguf": "deepspec_dflash",
    "gguf/llamacpp_dspark.gguf": "deepspec_dspark",
    "gguf/llamacpp_dspark_d2t.gguf": "speculators_dspark_legacy",
}
QUANTIZED = {"gguf/llamacpp_dflash_q8_0.gguf": "zlab_dflash"}


def read(*parts):
    return json.loads(GOLDEN.joinpath(*parts).read_text())


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "on", [backend(), Backend(torch.device("cpu"), torch.float32)], ids=["best", "reference"]
)
@pytest.mark.parametrize(("path", "case"), CASES.items())
def test_numbers(path, case, on):
    expected = read("drafters", case, "expected.json")
    tensors = load_file(GOLDEN / "drafters" / case / "expected.safetensors")
    drafter, context = block_drafter(GOLDEN / path, on=on), Context()
    model, config = drafter.model, drafter.model.config
    for key in ("block_size", "first_row", "num_drafts", "mask_token_id"):
        assert getattr(config, key) == expected["resolved"][key]
    assert list(config.taps) == expected["resolved"]["taps"]

    for index, step in enumerate(expected["steps"]):
        drafter.extend([(context, tensors["features"][context.length : step["start"]])])
        block = Segment(context.pages, context.length, range(-1, config.block_size - 1))
        (hidden,) = model.forward([step["anchor"]], Layout([block], on.device))
        close(hidden, tensors[f"step{index}.hidden"])
        hidden = hidden[config.first_row :]
        base = model.base_logits(hidden)
        close(base, tensors[f"step{index}.base_logits"])
        if head := model.dspark:
            state = head.start
            for j, previous in enumerate([step["anchor"], *step["draft_tokens"][:-1]]):
                logits, state = head.correct(base[j : j + 1], hidden[j : j + 1], previous, state)
                close(logits[0], tensors[f"step{index}.corrected_logits"][j])
                confidence = head.confidence(hidden[j : j + 1], previous)
                close(torch.tensor(confidence), tensors[f"step{index}.confidence"][j])


@pytest.mark.parametrize(("path", "case"), (CASES | QUANTIZED).items())
def test_rounds(path, case):
    drafter = drafter_engine(GOLDEN / path)
    engine = target_engine(taps=drafter.blocks.model.config.taps)
    commits = run(engine, Request("a", PROMPT, 64), chain(15), LocalLink(drafter))
    assert tokens_of(commits) == GREEDY
    steps = read("drafters", case, "expected.json")["steps"]
    assert [
        (r.start, r.anchor, r.tokens, r.accepted) for r in rounds_of(commits)[: len(steps)]
    ] == [(step["start"], step["anchor"], step["draft_tokens"], step["accepted"]) for step in steps]


@pytest.mark.parametrize(
    "case", read("ddtree", "build.json"), ids=lambda c: f"{c['logits']}-{c['budget']}"
)
def test_ddtree_shapes(case):
    logits = load_file(GOLDEN / "ddtree" / "logits.safetensors")[case["logits"]]
    ranked = [list(map(Guess, *backend().top_log_probs(row, case["budget"]))) for row in logits]
    draft = grow_tree(
        lambda path, _: ranked[len(path)], Ask(True, case["budget"], len(logits), (), 0, 0)
    )
    assert draft == (case["tokens"], case["parents"])
    if "visible" in case:
        _, _, enters, exits = Layout(
            [Segment([0] * 9, 0, draft.parents)], torch.device("cpu")
        ).by_row()
        visible = (enters <= enters[:, None]) & (enters[:, None] < exits)
        assert ["".join(map(str, row)) for row in visible.int().tolist()] == case["visible"]


@pytest.mark.parametrize(
    "case", read("ddtree", "build.json"), ids=lambda c: f"{c['logits']}-{c['budget']}"
)
def test_ddtree_walks(case):
    engine, draft = target_engine(), Draft(case["tokens"], case["parents"])
    for walk in case["walks"]:
        sequence = Sequence(Request("a", [0], 99), tree(case["budget"]), tokens=[0, 0], cached=1)
        logits = torch.nn.functional.one_hot(torch.tensor(walk["target_choice"])).float()
        path, commit = engine._walk(sequence, draft, logits)
        assert (path, commit.tokens[-1]) == (walk["path"], walk["next_token"])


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


def test_each_tree_node_is_scored_given_its_own_path():
    """With a recurrent head, the order in which nodes are expanded must not matter."""
    drafter, context = block_drafter(GOLDEN / "drafters" / "deepspec_dspark_rnn"), Context()
    features = load_file(GOLDEN / "drafters" / "deepspec_dspark_rnn" / "expected.safetensors")[
        "features"
    ]
    drafter.extend([(context, features[:13])])
    alone, crowded = drafter.run([(context, GREEDY[0], Ask(True, 7, 7, (), 0, 0))] * 2)
    for path in [(), (5,)]:
        alone(path, 0)
    for path in [(), (5,), (9,), (9, 6)]:
        crowded(path, 0)
    assert crowded((5, 6), 0) == alone((5, 6), 0) != crowded((9, 6), 0)
