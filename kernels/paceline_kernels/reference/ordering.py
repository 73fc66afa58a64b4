"""GPTQ's activation order: columns are stored group by group, and the inputs follow them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from paceline_kernels.formats import Matrix, Quantized, order_of
from paceline_kernels.reference.linear import Linear, Norm


def in_stored_order(
    make: Callable[[Sequence[Matrix], Norm | None], Linear],
    weights: Sequence[Matrix],
    norm: Norm | None,
    device: torch.device,
) -> Linear:
    """`make(weights, norm)`, such that matrices which share an order stay quantised.

    Those that read the same input do share one, since the order follows from that input.
    """
    first, *others = map(order_of, weights)
    if first is None or any(order is None or not order.equal(first) for order in others):
        return make(weights, norm)
    order = first.to(device)
    stored = [replace(each, order=None) for each in weights if isinstance(each, Quantized)]
    linear = make(stored, norm and replace(norm, weight=norm.weight[order]))
    return lambda x, add_to=None, shifts=None: linear(x.index_select(1, order), add_to, shifts)
