"""A stepwise drafter's graphs on Triton, against its plain passes."""

import pytest

from paceline_workers.checkpoints.targets import open_target
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.messages import Ask, DraftRequest, Update
from tests.gpu.device import LONG_IF_INTERPRETED, triton
from tests.support import TARGETS, stepwise_drafter


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen35", marks=LONG_IF_INTERPRETED)])
def test_graphs_draft_as_plain_passes_do(family):
    folder = TARGETS / family / "hf"
    target = open_target(str(folder))
    chain, tree = Ask(False, 2, 9, (), 0.8, 3), Ask(True, 3, 2, (), 0, 0)

    def rounds(on):
        engine = DrafterEngine(stepwise_drafter(folder, target, on, matched=True))

        def drafts(*updates):
            (reply,) = engine.answer([engine.accept(0, DraftRequest(1, [], list(updates)))])
            return reply.drafts

        first = drafts(Update("a", [5, 6, 7], 2, chain), Update("b", [9, 8], 1, tree))
        return first, drafts(Update("a", [first["a"].tokens[0], 11], 2, chain))

    expected = rounds(None)
    assert [len(draft.tokens) for drafts in expected for draft in drafts.values()] == [2, 3, 2]
    assert rounds(triton()) == expected
