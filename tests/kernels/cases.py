"""Inputs at awkward sizes, for every back end."""

from dataclasses import replace

import torch

from paceline_kernels.formats import NVFP4_SCALED, WEIGHT_FORMATS, Grouped, Quantized
from paceline_kernels.layout import Layout, Segment, Shape, StaticLayout, chain
from paceline_kernels.reference import AttentionSpec, DeltaSpec, ExpertBiases, MlpWeights, Routing

PAGES = 24
TREE = [-1, 0, 0, 1, 2, 1, 5, 0, 4]
BIG_TREE = [-1, *(max(0, row - row % 5 - 1) for row in range(1, 37))]
# heads, kv_heads, head_dim, rotated dimensions, gate columns, the rest of the spec
SHAPES = [
    (9, 3, 64, 64, 0, {}),
    (4, 4, 16, 8, 4, {"gate": "softplus"}),
    (8, 1, 128, 32, 1024, {"causal": False, "gate": "sigmoid"}),
    (4, 2, 48, 48, 0, {"window": 3}),
    (4, 2, 32, 32, 0, {"causal": False, "window": 20, "ahead": 20}),
    (2, 2, 16, 16, 0, {"causal": False, "window": 5, "anchored": True}),
    (4, 2, 16, 16, 0, {"window": 6, "sinks": torch.tensor([-2.0, 0, 3, 90])}),
    (2, 1, 512, 512, 0, {"v_norm": True}),
]
ROUTINGS = [
    (Routing(7, 3, normalize=False), 0),
    (Routing(7, 2), 8),
    (Routing(7, 2, True, scale=2.5, softcap=2.0, bias=torch.linspace(0.3, -0.3, 7)), 7),
    (Routing(7, 2, expert_scales=torch.linspace(0.5, 2, 7)), 0),
]
KERNEL_TYPES = [
    name for name, each in WEIGHT_FORMATS.items() if each.kernels and "ORDERED" not in name
]
_HALVES = {name: [0, 1] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}
_HALVES |= {"Q2_K": [-2, -1], "Q3_K": [-1], "Q6_K": [-1]}


def poison(cache):
    """No unwritten slot may be read."""
    for each in cache.tensors:
        each.fill_(torch.nan if each.is_floating_point() else 127)


def attend(backend, heads, kv_heads, head_dim, rotated, gates, options, tree=TREE, pad=None):
    """Fill three contexts, then run a tree, a plain row and a prompt chunk in one batch."""
    generator = torch.Generator().manual_seed(1)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    turns = random(256, rotated // 2)
    angles = torch.stack([turns.cos(), turns.sin()], dim=1).to(backend.device)
    norms = [backend.norm(1 + 0.1 * random(head_dim), 1e-6) for _ in "qk"]
    if "sinks" in options:
        options = options | {"sinks": backend.floats(options["sinks"])}
    if "v_norm" in options:
        options = options | {"v_norm": norms[0]}
    cache = backend.cache(2, PAGES, kv_heads, head_dim)
    poison(cache)
    attention = backend.attention(AttentionSpec(heads, angles, *norms, **options), cache, 1)

    pages = torch.randperm(PAGES, generator=generator).view(3, -1).tolist()
    before = [Segment(pages[0], 0, chain(63)), Segment(pages[1], 0, chain(16))]
    context = backend.activations(random(79, 2 * kv_heads * head_dim))
    attention.store(context, Layout(before, backend.device))
    batch = [
        Segment(pages[0], 63, tree),
        Segment(pages[1], 16, [-1]),
        Segment(pages[2], 0, chain(37)),
    ]
    layout = Layout(batch, backend.device)
    rows, projected = layout.rows, random(layout.rows, (heads + 2 * kv_heads) * head_dim + gates)
    if pad:
        layout = StaticLayout(Layout(batch, backend.device, *pad).packed, Shape(*pad, 37), 11)
        projected = torch.cat([projected, projected[: layout.rows - rows] * torch.nan])
    return attention(backend.activations(projected), layout)[:rows].float().cpu()


def cached_codes(backend):
    """Of heads that hold every eighth of a step of both 8-bit types, and so every tie."""
    exponents = 2.0 ** torch.arange(-9, 9)[:, None]
    floats = (exponents * torch.arange(64, 128) / 64).clamp(max=448)
    largest, rising = (
        (448, floats) if backend.kv_cache_dtype == "fp8" else (127, torch.arange(1016) / 8)
    )
    heads = rising.flatten()[:, None] * torch.tensor([1, -1])
    heads = torch.nn.functional.pad(heads.view(-1, 16), (0, 16), value=largest)
    angles = backend.floats(torch.tensor([[1.0], [0.0]]).repeat(256, 1, 16))
    cache, rows = backend.cache(1, 9, 1, 32), len(heads)
    attention = backend.attention(AttentionSpec(1, angles), cache, 0)
    layout = Layout([Segment(range(9), 0, chain(rows))], backend.device)
    attention.store(backend.activations(torch.cat([heads, 4 * heads], 1)), layout)
    return torch.stack(attention.read(layout.page_table[0]))[:, 0, :rows].cpu()


def nearly_all_close(actual, expected, atol):
    """In 8 bits, an element that lies on a rounding boundary may be stored a whole step apart."""
    errors = (actual - expected).abs()
    assert errors.quantile(0.9) < atol
    assert errors.max() < 0.2


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def random_blocks(kind, *shape):
    """Every bit is random but those of the scales that are floats, so that all codes occur."""
    stored = WEIGHT_FORMATS[getattr(kind, "name", kind)]
    generator = torch.Generator().manual_seed(sum(shape))

    def integers(low, high, *size):
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8)

    count = (*shape[:-1], shape[-1] // stored.block)
    if stored is NVFP4_SCALED:
        return stored.build(random_blocks("NVFP4", *shape), random(*shape[:-1]))
    if isinstance(stored, Grouped):
        codes, zeros = (integers(0, 2**stored.bits, *size) for size in (shape, count))
        codes -= (codes % 128 == 127).byte() * (stored.code == "FP8")  # Its NaNs.
        spread = 2e-3 if stored.bits == 4 else 2e-4
        return stored.build(codes, random(*count) * spread, zeros, group=stored.block)
    data = integers(0, 256, *count, stored.block_bytes)
    if stored.name == "MXFP4":
        data[..., 0] = integers(116, 121, *count)
    elif stored.name == "NVFP4":
        data[..., :4] = integers(0, 24, *count, 4)
    else:
        for word in _HALVES.get(stored.name, [0]):
            spread = 1e-3 if stored.block == 32 or stored.bits < 4 else 3e-5
            data.view(torch.float16)[..., word] = torch.randn(count, generator=generator) * spread
    return Quantized(stored, data.flatten(-2))


def width(kind, about):
    """One that ends inside a block of 256, if the format can."""
    block = WEIGHT_FORMATS[kind].block
    return -(-about // block) * block


def delta_spec(backend, tiled, key_dim=24, value_dim=32, taps=4):
    kernel = random(taps, 4 * key_dim + 6 * value_dim)
    floats = map(backend.floats, (kernel, -random(6).exp(), random(6).flip(0)))
    return DeltaSpec(
        2, 6, key_dim, value_dim, tiled, *floats, backend.norm(random(value_dim), 1e-6)
    )


def recur(backend, spec):
    """Prompts; then trees, a plain row and a new prompt; then a row after what each has kept."""
    layer, outputs = backend.delta_net(spec, state_slots=5), []
    layer.states.fill_(torch.nan), layer.tails.fill_(torch.nan)  # A new sequence reads neither.
    steps = [
        [(0, chain(70), 3, True), (0, chain(2), 0, True), (0, chain(1), 4, True)],
        [
            (70, BIG_TREE, 3, False),
            (1, TREE, 4, False),
            (2, chain(1), 0, True),
            (0, chain(19), 1, True),
        ],
        [
            (cached, chain(1), state_slot, True)
            for cached, state_slot in [(80, 3), (3, 4), (3, 0), (19, 1)]
        ],
    ]
    for step in steps:
        layout = Layout([Segment([0] * 8, *fields) for fields in step], backend.device)
        width = spec.channels + spec.value_heads * (spec.value_dim + 2)
        outputs.append(layer(backend.activations(random(layout.rows, width)), layout))
        if layout.unsettled_rows:
            layer.commit(layout, layout.packed.new_tensor([35, 2, 0, 18]))
    return torch.cat(outputs).float().cpu()


def mix(backend, routing, scores, rows=slice(None)):
    """With `scores` there is a shared expert, and with one more than the experts, its gate.

    Experts that have scales also get biases, large enough to be clamped.
    """
    kinds = ("MXFP4", "INT4_G128", "FP8_G32") if scores == 8 else ("Q4_K", "Q6_K", "Q8_0")
    stacked = MlpWeights(
        random_blocks(kinds[0], 7, 64, 256),
        random_blocks(kinds[1], 7, 64, 256),
        random_blocks(kinds[2], 7, 256, 64),
    )
    shared = MlpWeights(random(24, 256) / 16, random(24, 256).flip(0) / 16, random(256, 24) / 5)
    if routing.bias is not None:
        routing = replace(routing, bias=backend.floats(routing.bias))
    further = ()
    if routing.expert_scales is not None:
        routing = replace(routing, expert_scales=backend.floats(routing.expert_scales / 16))
        biases = ExpertBiases(*map(backend.floats, (5 * random(7, 128), random(7, 256))))
        further = "clamped", biases
    experts = backend.experts(routing, stacked, shared if scores else None, *further)
    x, logits = backend.activations(random(19, 256)[rows]), random(19, scores or 7)[rows]
    return experts(x, backend.floats(logits), torch.ones_like(x)).float().cpu()
