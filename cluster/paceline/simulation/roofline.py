"""How long a card would take over a forward pass, from its bandwidth and its arithmetic."""

from dataclasses import dataclass
from typing import NamedTuple

_OF_BANDWIDTH, _OF_FLOPS = 0.8, 0.6
_PASS_SECONDS = 0.5e-3
_ALL_REDUCE_SECONDS = 10e-6


class Card(NamedTuple):
    """Its maker's figures."""

    gib: float
    bytes_per_second: float
    flops: float
    """Dense, in bfloat16."""


CARDS = {
    "L4": Card(22.5, 0.3e12, 121e12),
    "A10": Card(22.5, 0.6e12, 125e12),
    "L40S": Card(45, 0.864e12, 362e12),
    "RTX3090": Card(24, 0.936e12, 71e12),
    "RTX4090": Card(24, 1.008e12, 165e12),
    "A100": Card(80, 2.039e12, 312e12),
    "H100": Card(80, 3.35e12, 990e12),
    "H200": Card(140, 4.8e12, 990e12),
}


@dataclass(frozen=True)
class Roofline:
    card: Card
    layers: int
    weights: float
    """How many every row is multiplied by."""
    cache_bytes: float
    """What a request's attention reads."""
    weight_bytes: float = 2.0
    """Of one weight."""
    experts: float = 0.0
    """How many weights they have."""
    chosen: float = 0.0
    """The share of the experts that a row uses."""
    ranks: int = 1

    def __call__(self, rows: float, requests: float) -> float:
        bandwidth = _OF_BANDWIDTH * self.card.bytes_per_second * self.ranks
        read = self.weights + self.experts * (1 - (1 - self.chosen) ** rows)
        flops = 2 * rows * (self.weights + self.experts * self.chosen)
        matrices = max(
            read * self.weight_bytes / bandwidth, flops / (_OF_FLOPS * self.card.flops * self.ranks)
        )
        sums = 2 * self.layers * _ALL_REDUCE_SECONDS * (self.ranks > 1)
        return _PASS_SECONDS + matrices + requests * self.cache_bytes / bandwidth + sums
