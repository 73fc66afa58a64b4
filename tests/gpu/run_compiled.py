"""Compile matmuls in bfloat16 for the architecture given, and hold their PTX to the reference.

This is a program of its own, because a process that interprets kernels cannot also compile them.
"""

import sys
from itertools import product

import torch
import triton
from gguf import GGMLQuantizationType as Type
from torch.utils._pytree import tree_leaves

from paceline_kernels.formats import dense
from paceline_kernels.gpu.backend import TritonBackend
from paceline_kernels.gpu.matmul import Groups, Matmul
from paceline_kernels.reference import Backend
from tests.gpu import ptx
from tests.kernels.cases import KERNEL_TYPES, random, random_blocks, width
from tools.gpu_rehearse.compiler import aim_at

CPU, DTYPE = torch.device("cpu"), torch.bfloat16
compile_launch = triton.JITFunction.run


def simulate(function, *arguments, grid, warmup, **options):
    compiled = compile_launch(function, *arguments, grid=grid, warmup=True, **options)
    given = zip(function.params, arguments, strict=True)
    passed = [
        value
        for parameter, value in given
        if set(tree_leaves(compiled.src.signature[parameter.name])) != {"constexpr"}
    ]
    ptx.run(compiled.asm["ptx"], grid, tree_leaves(passed))


def close(actual, expected):
    assert (actual - expected).norm() <= torch.finfo(DTYPE).eps * expected.norm()


def check_linear(weights, rows, gated=None, deterministic=False):
    x, bias = random(rows, weights[0].shape[1]).to(DTYPE), random(sum(map(len, weights)))
    linear = TritonBackend(CPU, DTYPE, deterministic=deterministic).linear(
        weights, None, bias, gated
    )
    expected = Backend(CPU, torch.float32).linear(weights, None, bias, gated)(x.float())
    out = linear(x, torch.zeros_like(expected, dtype=DTYPE))
    close(out, expected)
    close(linear(x, out), 2 * expected)


def check_experts():
    stack, x = random_blocks(Type.Q4_K, 3, 70, 256), random(2, 256).to(DTYPE)
    groups = Groups(torch.tensor([[1, 2], [9, 9], [0, 3]]).int(), torch.tensor([2, 0, 2]).int(), 2)
    actual = Matmul([stack.format.for_triton(stack, CPU, DTYPE)], None, None, False).grouped(
        x, groups, DTYPE
    )
    close(actual, (dense(stack)[[2, 0, 0, 2]] @ x.float()[[0, 0, 1, 1], :, None])[..., 0])


aim_at(int(sys.argv[1]))
triton.JITFunction.run = simulate
check_linear([random_blocks(Type.Q6_K, 37, 512), random_blocks(Type.Q4_K, 40, 512)], 3)
if "--all" in sys.argv:
    for kind, rows in product(KERNEL_TYPES, [13, 70]):
        check_linear([random_blocks(kind, 70, width(kind, 800))], rows)
    for kind in KERNEL_TYPES:
        table = random_blocks(kind, 20, 512)
        close(TritonBackend(CPU, DTYPE).embedding(table)(torch.arange(20).int()), dense(table))
    check_linear([random_blocks(Type.Q4_K, 70, 512), random_blocks(Type.Q8_0, 70, 512)], 24, "silu")
    check_linear([random_blocks(Type.Q8_0, 128, 512), random(24, 512) / 20], 40)
    check_linear([random(70, 512) / 20], 70, deterministic=True)
    check_experts()
