"""What our step and our attention are compared with."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from paceline_kernels.gpu.backend import TritonBackend
from paceline_kernels.graphs import Graphs
from paceline_kernels.layout import Layout, Segment, pages_for
from paceline_kernels.reference import AttentionSpec
from tools.gpu_check.loading import DEVICE
from tools.gpu_check.synthetic import Pair

Figures = Iterator[tuple[str, Any]]
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # The interpreter lacks it.


def milliseconds(step: Callable[[], object], toy: bool) -> float:
    """The median wall time, from a quiet device to a quiet device, after a few steps to warm up."""
    times = []
    for _ in range(1 if toy else 12):
        began = time.perf_counter()
        step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return round(1000 * statistics.median(times[-9:]), 4)


@torch.no_grad()
def attention(toy: bool) -> Figures:
    """A 16-node tree at Qwen3-8B's heads. Ours also rotates and stores; torch's only attends."""
    (heads, kv_heads, dim), backend = (
        (2, 1, 16) if toy else (32, 8, 128),
        TritonBackend(DEVICE, DTYPE),
    )
    parents, repeats = [-1, *(row // 2 for row in range(15))], 1 if toy else 20

    def replayed(step: Callable[[], torch.Tensor]) -> float:
        def steps() -> list[torch.Tensor]:
            return [step() for _ in range(repeats)]

        graphs = Graphs[object](DEVICE)
        graphs.add(0, steps)
        return round(milliseconds(graphs[0][0], toy) / repeats, 4)

    def compare(context: int) -> dict[str, float]:
        pages = pages_for(context + 16)
        cache, layout = (
            backend.cache(1, pages, kv_heads, dim),
            Layout([Segment(range(pages), context, parents)], DEVICE),
        )
        cache.keys.normal_(), cache.values.normal_()
        layer = backend.attention(
            AttentionSpec(heads, backend.floats(torch.ones(context + 16, 2, dim // 2))), cache, 0
        )
        rows = backend.activations(torch.randn(16, (heads + 2 * kv_heads) * dim))
        q = backend.activations(torch.randn(1, heads, 16, dim))
        k, v = (
            side[0].transpose(0, 1).reshape(1, kv_heads, -1, dim).contiguous()
            for side in (cache.keys, cache.values)
        )
        mask = functional.pad(layout.ancestors(0), (context, 0), value=True)
        # Grouped heads as further rows, since with `enable_gqa` a mask forces the slowest kernel.
        q, mask = q.view(1, kv_heads, -1, dim), mask.repeat(heads // kv_heads, 1)
        return {
            "triton_ms": replayed(lambda: layer(rows, layout)),
            "torch_ms": replayed(lambda: functional.scaled_dot_product_attention(q, k, v, mask)),
        }

    for context in (32,) if toy else (1024, 8192, 32768):
        yield f"context_{context}", compare(context)


@torch.no_grad()
def transformers_step(toy: bool) -> Figures:
    """A plain step of Qwen3-8B with a static cache and, on a GPU, `torch.compile`."""
    import transformers

    library: Any = transformers
    context, keys = 8 if toy else 1024, Pair("Qwen3-8B", toy=toy).keys
    config = library.AutoConfig.for_model(**keys)
    with DEVICE:
        model = library.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    cache = library.StaticCache(config=config, max_cache_len=context + 64)
    tokens = torch.ones(1, context, dtype=torch.int64, device=DEVICE)
    model(tokens, past_key_values=cache, logits_to_keep=1)
    token, position = tokens[:, :1].clone(), torch.tensor([[context]], device=DEVICE)

    def decode(token: torch.Tensor, position: torch.Tensor) -> Any:
        return model(token, position_ids=position, past_key_values=cache).logits.argmax(-1)

    yield "eager_step_ms", milliseconds(lambda: decode(token, position).item(), toy)
    compiled = torch.compile(decode, mode="reduce-overhead", disable=DEVICE.type != "cuda")
    yield "compiled_step_ms", milliseconds(lambda: compiled(token, position).item(), toy)
