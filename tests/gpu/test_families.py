"""The families with arithmetic of their own, on Triton, against transformers' logits."""

import pytest
import torch
from safetensors.torch import load_file

from paceline_kernels.layout import Layout, Segment, chain
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.errors import PacelineError
from paceline_workers.models.target import TargetModel
from tests.gpu.device import DEVICE, LONG_IF_INTERPRETED, triton
from tests.support import TARGETS
from tests.workers.drafter.test_gemma_blocks import largest_error

LONG = "mixtral", "phi3", "qwen3next", "gemma3", "gemma4moe", "gptoss"


@pytest.mark.parametrize(
    "name", ["gemma4small", *(pytest.param(name, marks=LONG_IF_INTERPRETED) for name in LONG)]
)
def test_a_prompt_past_the_window_then_a_tree_then_a_plain_row(name):
    expected = load_file(TARGETS / name / "expected.safetensors")
    ids, errors = expected["input_ids"], []
    model = TargetModel(open_target(str(TARGETS / name / "hf")), triton(), 64, 4)
    # Each step's parents, and the row of the text that each node has. Strays have the first.
    steps = (chain(13), range(13)), ([-1, 0, 0, 1, 2], [13, 0, 14, 0, 15]), ([-1], [16])
    for parents, rows in steps:
        layout = Layout([Segment([2, 0, 1], rows[0], parents, settled=not rows[0])], DEVICE)
        logits = model.logits(model.forward(ids[list(rows)].to(DEVICE), layout)[0]).cpu()
        if layout.unsettled_rows:
            model.keep(layout, torch.tensor([len(rows) - 1], dtype=torch.int32, device=DEVICE))
        errors += [logits[node] - expected["logits"][row] for node, row in enumerate(rows) if row]
    print(f"The largest error of {name} is {(error := torch.cat(errors).abs().max()):.1e}")
    assert error < 2e-4


def test_a_drafter_with_gemma_s_layers(tmp_path):
    assert largest_error(tmp_path / "drafter", k_eq_v=True, on=triton()) < 2e-4


def test_gemma_3_is_refused_in_float16():
    with pytest.raises(PacelineError, match="overflow float16"):
        TargetModel(open_target(str(TARGETS / "gemma3/hf")), triton(torch.float16), 64, 4)
