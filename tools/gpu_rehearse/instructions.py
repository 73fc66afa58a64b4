"""How many instructions the matmul spends on a packed weight, counted in its SASS."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import Any
from unittest.mock import patch

import torch
import triton

from paceline_kernels.formats import WEIGHT_FORMATS
from paceline_kernels.gpu.matmul import Matmul, matmul_kernel

_OUTPUTS, _INPUTS = 5120, 17408  # Qwen3.6-27B's down projection.


def per_weight(kind: str, rows: int, dtype: torch.dtype = torch.bfloat16) -> float:
    """For a batch of `rows`, on the architecture that Triton's active driver names.

    It is every instruction of the main loop, loads and tensor-core products too, times the threads
    that run it, over the weights that they cover.
    """
    kernel, given = compile_matmul(kind, rows, dtype)
    loop = main_loop(kernel.asm["cubin"])
    # From the products, since the compiler may have unrolled the loop.
    weights = sum(_products(opcode) * count for opcode, count in loop.items()) / given["BLOCK_M"]
    passes = -(-rows // given["BLOCK_M"])
    return float(loop.total() * 32 * passes / weights)


def compile_matmul(kind: str, rows: int, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """The kernel that such a batch launches, and its arguments by name."""
    meta, stored = torch.device("meta"), WEIGHT_FORMATS[kind]
    planes = stored.for_triton(stored.empty((_OUTPUTS, _INPUTS), meta), meta, dtype)
    matmul = Matmul([planes], None, gated=None, deterministic=False)
    x, out = (torch.empty(rows, width, dtype=dtype, device=meta) for width in (_INPUTS, _OUTPUTS))
    with patch.object(matmul_kernel, "run") as run:
        matmul(x, out, add=True)
    arguments, options = run.call_args
    kernel = matmul_kernel.run(*arguments, **options | {"warmup": True})
    return kernel, dict(zip(matmul_kernel.arg_names, arguments, strict=True))


def main_loop(cubin: bytes) -> Counter[str]:
    """The opcodes from a backward branch's target to the branch, around the most products."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-sass", file.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*([0-9a-f]+)\*/\s+(?:@\S+ )?([\w.]+)(.*?);", sass)
    opcodes = {int(address, 16): opcode for address, opcode, _ in lines}
    loops = [
        Counter(opcodes[at] for at in range(int(rest.split()[-1], 16), int(address, 16) + 1, 16))
        for address, opcode, rest in lines
        if opcode.split(".")[0] == "BRA"
    ]
    return max(loops, key=lambda loop: sum(map(_products, loop.elements())))


def _products(opcode: str) -> int:
    """The multiplications that one warp does in a tensor-core instruction."""
    if shape := re.match(r"HMMA\.(16)(8)(\d+)|HGMMA\.64x(\d+)x(\d+)", opcode):
        return 16 * int(shape[2] or shape[4]) * int(shape[3] or shape[5])
    return 0
