"""Holding a loaded drafter to the numbers of a golden case."""

import json

import torch
from safetensors.torch import load_file

from paceline_kernels.layout import Layout, Segment
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.drafter.proposer import Context
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask
from paceline_workers.requests import Request
from tests.support import (
    GOLDEN,
    GREEDY,
    PROMPT,
    chain,
    rounds_of,
    run,
    target_engine,
    tokens_of,
    wanted,
)


def read(*parts):
    return json.loads(GOLDEN.joinpath(*parts).read_text())


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def check_numbers(drafter, case):
    expected = read("drafters", case, "expected.json")
    tensors = load_file(GOLDEN / "drafters" / case / "expected.safetensors")
    model, config, context = drafter.model, drafter.model.config, Context()
    resolved = {key: getattr(config, key) for key in expected["resolved"]}
    assert resolved | {"taps": list(config.taps)} == expected["resolved"]

    for index, step in enumerate(expected["steps"]):
        features = tensors["features"][context.length : step["start"]]
        request = wanted(drafter, features, step["anchor"], Ask(False, 99, 99, (), 0, 0), context)
        rows = Segment(context.pages, context.length, range(-1, config.block_size - 1))
        (hidden,) = model.forward(
            torch.tensor([step["anchor"]]), Layout([rows], torch.device("cpu"))
        )
        close(hidden, tensors[f"step{index}.hidden"])
        (block,) = drafter.propose([request])
        for depth in range(config.num_drafts):
            path = tuple(step["draft_tokens"][:depth])
            close(block.node(path).base_logits[0], tensors[f"step{index}.base_logits"][depth])
            if head := model.head:
                close(
                    block.corrected(head, path)[0], tensors[f"step{index}.corrected_logits"][depth]
                )
            if (confidence := tensors.get(f"step{index}.confidence")) is not None:
                close(head.confidence(block.node(path))[0, 0], confidence[depth])


def check_rounds(drafter, case):
    engine, link = (
        target_engine(drafter.model.config.taps),
        LocalLink(DrafterEngine(drafter)),
    )
    commits = run(engine, Request("a", PROMPT, 64), chain(15), link)
    assert tokens_of(commits) == GREEDY
    steps = read("drafters", case, "expected.json")["steps"]
    assert [
        (r.start, r.anchor, r.tokens, r.accepted) for r in rounds_of(commits)[: len(steps)]
    ] == [(step["start"], step["anchor"], step["draft_tokens"], step["accepted"]) for step in steps]
