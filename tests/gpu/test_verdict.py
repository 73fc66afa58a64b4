"""The kernels between logits and kept rows, against their references."""

import numpy as np
import pytest
import torch

from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.noise import noise_key, pack_noise
from paceline_kernels.reference.sampling import adjust, lowest_kept
from paceline_kernels.rules import ENTRY, NO_ENTRIES, Rule, RuleWriter
from paceline_kernels.transfers import words
from tests.gpu.device import DEVICE, HALF, REFERENCE, close, triton
from tests.kernels.cases import BIG_TREE, TREE, random

from paceline_kernels.gpu import sampling  # isort: skip

VOCABULARY = 5003


def test_noise():
    logits, ids = 3 * random(4, VOCABULARY), torch.arange(VOCABULARY, dtype=torch.int32) * 3
    scales = enumerate([0, 0.8, 2, 50])
    packed = b"".join(pack_noise([noise_key(row, 9)], scale) for row, scale in scales)
    noise = words(bytearray(packed)).view(4, -1)
    ours = triton().add_noise_to_rows(*(x.to(DEVICE) for x in (logits, noise, ids)))
    close(ours, REFERENCE.add_noise_to_rows(logits, noise, ids))


CUTS = [
    Rule(0.7, 20, 0.8),
    Rule(1.0, 1),
    Rule(1.5, 4500),
    Rule(2.0, 2**31 - 1, 0.5),
    Rule(0.6, 0, 0.9),
    Rule(1.0, 0, 1e-50),
    Rule(1e-35, 5, 0.9),
    Rule(1.0, min_p=0.1),
    Rule(1.0, 50, 0.95, 0.05),
    Rule(2.0, 0, 0.7, 0.2),
]


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["distinct", "tied", "masked"])
def test_cuts_keep_what_a_sort_keeps(kind):
    logits, writer = 3 * random(len(CUTS), VOCABULARY), RuleWriter(len(CUTS))
    logits = logits.round() if kind == "tied" else logits
    if kind == "masked":
        logits[:, 3:-4] = -torch.inf
    for row, rule in enumerate(CUTS):
        writer.write(row, rule, [0])
    rows = torch.arange(len(CUTS), dtype=torch.int32)
    floors = sampling.floors(*(x.to(DEVICE) for x in (logits, writer.packed(), rows))).cpu()
    for values, rule, floor in zip(logits, CUTS, floors, strict=True):
        adjusted = adjust(values, rule, NO_ENTRIES, [], None)
        kept = (adjusted >= lowest_kept(adjusted, rule)) & adjusted.isfinite()
        assert torch.equal(values >= floor, kept), rule


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_choices_under_every_rule(dtype):
    """A few tokens are far ahead, so that what is done to them decides."""
    layout = Layout(
        [Segment([0], 0, TREE), Segment([1], 0, TREE), Segment([2], 0, chain(4))], DEVICE
    )
    chance, favourites = np.random.default_rng(0), [3, 4100, 4500, 4999, 5002]
    logits = random(layout.rows, VOCABULARY)
    logits[:, favourites] += 8
    logits[-1, [4100, 4500]] = 20  # The first of a tie wins.
    tokens = torch.tensor(chance.choice(favourites, layout.rows), dtype=torch.int32)
    entries = np.array([(4100, 1.5, 2, 0), (3, 0, 0, 1), (77, 7, 0, 0)], ENTRY)
    masks = [None if row % 3 else chance.bytes(628) for row in range(len(TREE))]
    writer, keys = RuleWriter(layout.rows), [noise_key(1, row) for row in range(len(TREE))]
    writer.write(0, Rule(0, 0, 1, 0, 1.1, 0.4, 0.7), keys, entries, masks)
    writer.write(len(TREE), Rule(0.9, 4, 0.9, 0.01, 1, 0.8), keys)
    writer.write(2 * len(TREE), Rule(3.0), keys[:2])
    scored = torch.arange(1, layout.rows, dtype=torch.int32)
    inputs = logits[1:].to(dtype), writer.packed(), scored, tokens, layout.by_row.parents.cpu()
    ours = triton().choose(*(x.to(DEVICE) for x in inputs)).tolist()
    assert (ours, ours[-1]) == (REFERENCE.choose(*inputs).tolist(), 4100)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(3))
def test_walk_and_compaction(seed):
    segments = [
        Segment([3, 0, 5, 6], 14, BIG_TREE),
        Segment([1], 2, TREE),
        Segment([2], 3, chain(4), 0, True),
    ]
    generator = torch.Generator().manual_seed(seed)
    tokens, chosen = torch.randperm(50, generator=generator).int(), torch.full([50], 99).int()
    for first, segment in zip((0, 37), segments, strict=False):
        path = segment.path_to(len(segment.parents) - 1 - 4 * seed)
        chosen[[first + node for node in path[:-1]]] = tokens[[first + node for node in path[1:]]]
    results = []
    for backend in (triton(), REFERENCE):
        layout, cache = Layout(segments, backend.device), backend.cache(2, 7, 3, 20)
        cache.keys.copy_(random(2, 7, 3, 16, 20)), cache.values.copy_(-cache.keys)
        leaves = backend.walk(layout, tokens.to(backend.device), chosen.to(backend.device))
        backend.compact(cache, layout, leaves)
        assert leaves.tolist() == [36 - 4 * seed, 8 - 4 * seed, 3]
        results.append(torch.stack([cache.keys, cache.values]).cpu())
    assert torch.equal(*results)
