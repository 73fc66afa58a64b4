"""Compiles a launch for a card that is not here, and reads what the compiler made of it."""

import re
import subprocess
import tempfile
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from tools.gpu_rehearse.launches import Launch


class Compiled(NamedTuple):
    registers: int
    spilled: int
    """Bytes of stack and local memory for each thread."""
    shared: int
    constants: str


@cache
def _driver(architecture: int) -> Any:
    """Triton keeps each device's kernels apart, so every architecture is a device of its own."""
    return SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
    )


def aim_at(architecture: int) -> None:
    triton.runtime.driver.set_active(_driver(architecture))


def compile_launch(launch: Launch, architecture: int) -> Compiled:
    aim_at(architecture)
    assert launch.triton
    function, arguments, options = launch.triton
    kernel = function.run(*arguments, warmup=True, **options)
    given = dict(zip(function.arg_names, arguments, strict=False)) | options
    constants = (
        f"{p.name}={given.get(p.name, p.default)}" for p in function.params if p.is_constexpr
    )
    return Compiled(*_usage(kernel), kernel.metadata.shared, " ".join(constants))


@cache
def _usage(kernel: Any) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        used = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return int(used["REG"]), int(used["STACK"]) + int(used["LOCAL"])
