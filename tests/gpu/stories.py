"""One sequence's rows, reached in different ways: what a deterministic operator must not notice."""

from itertools import pairwise

import torch

from paceline_kernels.layout import Layout, Segment, Shape, StaticLayout, chain, pages_for
from tests.gpu.device import DEVICE

# The sequence goes on along PATH, which takes first, middle and last children. The walk comes to it
# after other leaves, and from above and below the fork that it last rebuilt.
TREE = [-1, 0, 0, 1, 1, 1, 2, 4, 3, 4, 7, 9, 9, 6]
PATH = [0, 1, 4, 9, 12]


def sum_dots_in_order(monkeypatch):
    """The interpreter's `tl.dot` is BLAS's, which unlike a card rounds each row by its place."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(_, a, b, sums, *options):
        products = a.data.astype("float32")[..., None] * b.data[..., None, :, :]
        return TensorHandle(products.cumsum(-2)[..., -1, :] + sums.data, sums.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def stories(prompt):
    """Each is a list of steps, and a step is the sequence's (cached, parents, settled, kept rows).

    All go through the same `prompt + len(PATH) + 1` positions.
    """

    def chunks(*ends):
        return [(a, chain(b - a), True, range(b - a)) for a, b in pairwise(ends)]

    end = prompt + len(PATH)
    return {
        "plain": chunks(0, *range(prompt, end + 2)),
        "prompt": chunks(0, 3, end + 1),
        "chain": [
            *chunks(0, prompt),
            (prompt, chain(len(PATH) + 2), False, range(len(PATH))),
            *chunks(end, end + 1),
        ],
        "tree": [*chunks(0, prompt), (prompt, TREE, False, PATH), *chunks(end, end + 1)],
    }


def tell(story, inputs, operator, keep, beside=0):
    """The operator's outputs for `inputs`. With `beside`, after a stranger's rows, and padded."""
    generator, outputs = torch.Generator().manual_seed(0), []
    pages = range(1, 1 + pages_for(len(inputs) + len(TREE)))
    for cached, parents, settled, kept in story:
        segments = [Segment(pages, cached, parents, 1, settled)]
        layout = Layout(segments, DEVICE)
        if beside:
            segments.insert(0, Segment([0], 0, chain(beside)))
            shape = Shape(beside + len(parents) + 2, 4, beside + len(parents))
            layout = StaticLayout(Layout(segments, DEVICE, *shape[:2]).packed, shape, len(pages))
        rows = [beside + row for row in kept]
        batch = torch.randn(layout.rows, inputs.shape[1], generator=generator).to(inputs)
        batch[rows] = inputs[cached : cached + len(rows)]
        outputs.append(operator(batch, layout)[rows])
        if layout.unsettled_rows:
            leaves = [0, kept[-1], 0, 0] if beside else [kept[-1]]
            keep(layout, layout.packed.new_tensor(leaves))
    return torch.cat(outputs)
