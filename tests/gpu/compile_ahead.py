"""Compile every kernel in bfloat16 for the architecture given, and print its shared memory.

The operators run at Qwen3.6's sizes on the meta device, and each launch compiles instead. This is a
program of its own, because a process that interprets kernels cannot also compile them.
"""

import json
import sys
from types import SimpleNamespace

import gguf
import torch
import triton
from triton.backends.compiler import GPUTarget

from paceline_kernels.gpu.backend import TritonBackend
from paceline_kernels.layout import StaticLayout
from paceline_kernels.quantized import KERNEL_TYPES, Quantized
from paceline_kernels.reference import AttentionSpec, DeltaSpec, MlpWeights, Routing

card = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
)
triton.runtime.driver.set_active(card)
launch, shared = triton.JITFunction.run, {}


def compile_only(function, *arguments, warmup, **options):
    compiled = launch(function, *arguments, warmup=True, **options)
    assert compiled.asm["cubin"]
    shared[compiled.name] = max(shared.get(compiled.name, 0), compiled.metadata.shared)


triton.JITFunction.run = compile_only
torch.set_default_device("meta")
backend = TritonBackend(torch.device("meta"), torch.bfloat16)
ROWS = 64
layout = StaticLayout(torch.empty(999, dtype=torch.int32), ROWS, 2, 64)
ints = torch.empty(ROWS, dtype=torch.int32)


def rows(width):
    return torch.empty(ROWS, width, dtype=torch.bfloat16)


def blocks(kind, *shape):
    return Quantized(
        kind, torch.empty(gguf.quant_shape_to_byte_shape(shape, kind), dtype=torch.uint8)
    )


def norm(width):
    return backend.norm(torch.empty(width), 1e-6)


for heads, kv_heads, dim, options in [
    (24, 4, 256, {"gate": "sigmoid"}),
    (32, 8, 128, {"causal": False}),
]:
    spec = AttentionSpec(heads, torch.empty(99, 2, 32), norm(dim), norm(dim), **options)
    cache = backend.cache(1, 16, kv_heads, dim)
    width = (heads * (2 if spec.gate else 1) + 2 * kv_heads) * dim
    backend.attention(spec, cache, 0)(rows(width), layout)

every_type = [*(blocks(kind, 1024, 5120) for kind in KERNEL_TYPES), torch.empty(1, 5120)]
backend.linear(every_type, norm(5120), torch.empty(6145))(rows(5120), rows(6145))
backend.embedding(every_type[0])(ints)

stacked = MlpWeights(
    *(blocks(KERNEL_TYPES[0], 256, *shape) for shape in [(512, 2048), (512, 2048), (2048, 512)])
)
mlp = MlpWeights(torch.empty(512, 2048), torch.empty(512, 2048), torch.empty(2048, 512))
backend.experts(Routing(256, 8), stacked, mlp)(rows(2048), rows(257).float(), rows(2048))

spec = DeltaSpec(
    16, 48, 128, 128, True, torch.empty(4, 10240), torch.empty(48), torch.empty(48), norm(128)
)
delta_net = backend.delta_net(spec, seats=2)
delta_net(rows(16480), layout)
delta_net.commit(layout, ints)

noise = torch.empty(ROWS, 3, dtype=torch.int32)
backend.add_noise_to_rows(rows(248_320), noise, ints)
backend.compact(
    cache, layout, backend.walk(layout, ints, backend.choose(rows(248_320), noise, ints.float()))
)
print(json.dumps(shared))
