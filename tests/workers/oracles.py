"""Holding an MTP head or an EAGLE-3 drafter, inside its engine, to its oracle's logits."""

import torch
from safetensors.torch import load_file

from paceline_kernels.layout import Layout, Segment, chain, pages_for
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.messages import Ask, DraftRequest, Update
from paceline_workers.models.target import TargetModel
from tests.support import STEPWISE, TARGETS, TINY, backend, stepwise_drafter

CHAIN, TREE = Ask(False, 3, 3, (), 0, 0), Ask(True, 32, 2, (), 0, 0)
_MOE = STEPWISE / "mtp_qwen35moe"
CASES = {  # The target, the drafter, and the folder of expected values.
    **{path.name: (TINY, path, path) for path in sorted(STEPWISE.glob("eagle3_*"))},
    **{
        f"{path.parent.name}_gguf": (TINY, path, path.parent)
        for path in sorted(STEPWISE.glob("eagle3_*/model.gguf"))
    },
    "mtp": (TARGETS / "qwen35/hf", "mtp", STEPWISE / "mtp_qwen35"),
    "mtp_gguf": (TARGETS / "qwen35/model-f32.gguf", "mtp", STEPWISE / "mtp_qwen35"),
    "mtp_experts": (TARGETS / "qwen35moe/hf", "mtp", _MOE),
    "mtp_experts_gguf": (_MOE / "model.gguf", "mtp", _MOE),
    "mtp_experts_alone": (TARGETS / "qwen35moe/model-f32.gguf", _MOE / "mtp-model.gguf", _MOE),
    "mtp_next": (TARGETS / "qwen3next/hf", "mtp", STEPWISE / "mtp_qwen3next"),
    "mtp_next_gguf": (TARGETS / "qwen3next/model-bf16.gguf", "mtp", STEPWISE / "mtp_qwen3next"),
}


def load_case(case, on=None, **options):
    target = open_target(str(CASES[case][0]))
    return target, stepwise_drafter(CASES[case][1], target, on, **options)


class Examination:
    """Plays a target's part in the rounds of `tests/data/stepwise/rounds.py`."""

    def __init__(self, case, on=None, **options):
        target, drafter = load_case(case, on, **options)
        drafter.contexts.pool.max_cached = 64
        self.expected = load_file(CASES[case][2] / "expected.safetensors")
        self.engine, self.errors = DrafterEngine(drafter), []
        self._target = TargetModel(target, backend(), 64, 4, drafter.model.config.taps)
        self._sent, self._logits, logits = {}, [], drafter.model.logits

        def noting(states):
            self._logits.append((result := logits(states)).cpu().clone())
            return result

        drafter.model.logits = noting

    def text(self, name):
        return self.expected[f"{name}.text"].tolist()

    def start_from_cache(self, request, name):
        """Returns how many positions the drafter already had."""
        text = self.text(name)
        reused = self._send(Update(request, text, 0, None, reuse=len(text) - 1)).reused[request]
        self._sent[request] = len(text), reused
        return reused

    def check_chain(self, request, name):
        draft = self._ask(request, name, CHAIN)
        self._compare(torch.stack([rows[0] for rows in self._logits]), f"{name}.logits")
        assert draft.tokens == self.expected[f"{name}.drafts"].tolist()

    def check_tree(self, request, name):
        """The two best guesses share the second pass."""
        self._ask(request, name, TREE)
        root, level, *_ = self._logits
        self._compare(torch.stack([root[0], level[0]]), f"{name}.logits")
        self._compare(level[1], f"{name}.branch")

    def _ask(self, request, name, ask):
        text, (tokens, rows) = self.text(name), self._sent.get(request, (0, 0))
        end = len(text) - 1
        layout = Layout(
            [Segment(range(pages_for(end)), 0, chain(end), 0, True)], torch.device("cpu")
        )
        _, features = self._target.forward(torch.tensor(text[:-1]), layout)
        self._sent[request], self._logits[:] = (len(text), end), []
        update = Update(request, text[tokens:], end - rows, ask)
        return self._send(update, features[rows:]).drafts[request]

    def _send(self, update, features=None):
        accepted = self.engine.accept(0, DraftRequest(1, [], [update], features))
        return self.engine.answer([accepted])[0]

    def _compare(self, logits, name):
        expected = self.expected[name][: len(logits)]
        self.errors.append(float((logits - expected).abs().max()))
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def examine(case, on=None, **options):
    """Returns the largest error."""
    exam = Examination(case, on, **options)
    for name in ("prompt", "accepted0", "accepted2", "accepted3"):
        exam.check_chain("chain", name)
    # The second page's last row holds the token at which the fork differs.
    assert exam.start_from_cache("hit", "accepted3") == 32
    exam.check_chain("hit", "accepted3")
    assert exam.start_from_cache("tree", "prompt") == 16
    for name in ("prompt", "accepted2"):
        exam.check_tree("tree", name)
    exam.check_chain("tree", "accepted3")
    assert exam.start_from_cache("fork", "fork") == 16
    exam.check_chain("fork", "fork")
    return max(exam.errors)
