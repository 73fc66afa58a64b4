"""Compile attention for the architecture given, and print each variant's shared memory.

A program of its own, because a process that interprets kernels cannot also compile them.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from paceline_kernels.gpu.attention import NUM_WARPS, constants, tree_attention_kernel
from paceline_kernels.reference import AttentionSpec

TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}

for shape in [
    (8, 4, 128, True, 16, torch.bfloat16),
    (8, 4, 128, True, 512, torch.bfloat16),
    (8, 4, 128, False, 16, torch.bfloat16),
    (3, 3, 64, True, 512, torch.float16),
    (8, 4, 128, True, 512, torch.float32),
]:
    kv_heads, group, head_dim, causal, *rest = shape
    spec = AttentionSpec(kv_heads * group, torch.empty(0), causal=causal)
    fixed, names = constants(spec, kv_heads, head_dim, *rest), tree_attention_kernel.arg_names
    types = (
        [TYPES[shape[-1]]] * 4
        + ["*i32"] * 6
        + ["i32", "i32", "i32", "fp32"]
        + ["constexpr"] * len(fixed)
    )
    # As at run time, where the compiler knows that the four tensors are aligned.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
    source = ASTSource(tree_attention_kernel, dict(zip(names, types, strict=True)), fixed, aligned)
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(source, target=target, options={"num_warps": NUM_WARPS})
    assert compiled.asm["cubin"]
    print(compiled.metadata.shared)
