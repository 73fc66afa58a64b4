"""Each Triton kernel against its reference, at awkward sizes."""

import os
import re
import subprocess
import sys
from functools import partial
from itertools import cycle
from unittest.mock import patch

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.utils._python_dispatch import TorchDispatchMode

from paceline_kernels.formats import WEIGHT_FORMATS, dense
from paceline_kernels.reference import MlpWeights, Routing
from tests.gpu.device import DEVICE, HALF, ON_GPU, REFERENCE, close, triton
from tests.gpu.stories import sum_dots_in_order
from tests.kernels.cases import KERNEL_TYPES, ROUTINGS, mix, random, random_blocks, width
from tests.support import ROOT

# isort: split
from triton.runtime.interpreter import interpreter_builder

from paceline_kernels.gpu.matmul import MAX_ROWS, matmul_kernel

DTYPES = [torch.float32, HALF]
WIDER = {"Q2_K": 1.01, "Q3_K": 1.062, "Q6_K": 1.014, "NVFP4": 1.012, "NVFP4_SCALED": 1.01}
every_type = pytest.mark.parametrize("kind", KERNEL_TYPES)


def multiply(backend, weights, rows, gated=None):
    inputs = weights[0].shape[1]
    outputs = len(weights[0]) if gated else sum(map(len, weights))
    norm, x = backend.norm(random(inputs), 1e-5), backend.activations(random(rows, inputs))
    linear = backend.linear(weights, norm, random(sum(map(len, weights))), gated)
    return torch.cat([linear(x), linear(x, backend.activations(torch.ones(rows, outputs)))])


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [None, "silu", "gelu", "clamped"])
def test_dense_linear(dtype, gated):
    weights = (random(46, 60) / (2 if gated == "clamped" else 8)).chunk(2)
    close(
        multiply(triton(dtype), weights, 19, gated), multiply(REFERENCE, weights, 19, gated), dtype
    )


@pytest.mark.parametrize(
    ("kind", "rows", "dtype"),
    [
        *((kind, 1, torch.float32) for kind in KERNEL_TYPES),
        *zip(KERNEL_TYPES[::3], cycle([70, 1, 16, 257, 9, 33]), cycle([HALF])),
        *((kind, rows, HALF) for kind in KERNEL_TYPES for rows in (2, 15, 24, 64, 300) if ON_GPU),
    ],
)
def test_linear_on_blocks(kind, rows, dtype):
    inputs = width(kind, 288)
    weights = [random_blocks(kind, 37, inputs), random(5, inputs) / 30]
    close(multiply(triton(dtype), weights, rows), multiply(REFERENCE, weights, rows), dtype)


@pytest.mark.parametrize("up", [Type.Q4_K, Type.Q5_K], ids=["alike", "of two types"])
def test_a_gate_and_an_up(up):
    weights = [random_blocks(Type.Q4_K, 70, 512), random_blocks(up, 71, 512)[1:]]
    close(
        multiply(triton(HALF), weights, 24, "silu"), multiply(REFERENCE, weights, 24, "silu"), HALF
    )


@pytest.mark.quick
@every_type
@pytest.mark.parametrize("dtype", [torch.float32, HALF, *([torch.float16] if ON_GPU else [])])
def test_every_weight_is_decoded_to_within_its_rounding(kind, dtype):
    table = random_blocks(kind, 50, width(kind, 288))
    tokens = torch.tensor([49, 0, 7, 7], dtype=torch.int32)
    actual, expected = triton(dtype).embedding(table)(tokens.to(DEVICE)), dense(table)[tokens]
    largest = expected.unflatten(1, (-1, 32)).abs().amax(2).repeat_interleave(32, 1)
    rounding = torch.finfo(dtype).eps * (largest + torch.finfo(dtype).tiny)
    assert ((actual.cpu() - expected).abs() <= 3 * rounding).all()


@every_type
def test_packed_weights_take_about_their_stored_size(kind):
    stack = WEIGHT_FORMATS[kind].empty((3, 20_000, 5120), torch.device("meta"))
    planes = stack.format.for_triton(stack, torch.device("meta"), HALF)
    assert (planes.data.shape[:2], planes.inputs) == ((3, 20_000), 5120)
    assert 1 <= planes.data.nbytes / stack.data.nbytes <= WIDER.get(kind, 1)


def test_a_linear_is_one_launch_and_its_splits_may_end_in_any_order(monkeypatch):
    """So it leaves its counters as it found them, which a graph's next replay needs."""
    weights = [random_blocks(Type.Q6_K, 37, 1024), random_blocks(Type.Q4_K, 40, 1024)]
    linear, x = triton().linear(weights), random(3, 1024).to(DEVICE)
    with patch.object(matmul_kernel, "run", wraps=matmul_kernel.run) as run:
        first = linear(x)
    assert [call.kwargs["grid"] for call in run.call_args_list] == [(1, 2, 4)]
    close(first, REFERENCE.linear(weights)(x.cpu()))
    for order in ([3, 2, 1, 0], [1, 3, 0, 2]) * (500 if ON_GPU else 1):
        if not ON_GPU:
            place = partial(type(interpreter_builder).set_grid_idx, interpreter_builder)
            monkeypatch.setattr(
                interpreter_builder, "set_grid_idx", lambda i, j, k, o=order, f=place: f(i, j, o[k])
            )
        assert torch.equal(linear(x), first)


def deterministic_operators(backend):
    """Each maps rows [n, 512] to rows."""
    norm, floats = backend.norm(random(512), 1e-5), random(24, 512) / 20
    blocks, stack = random_blocks(Type.Q4_K, 24, 512), random_blocks(Type.Q8_0, 3, 32, 512)
    stacked = MlpWeights(stack, stack, random(3, 512, 32))
    experts, router = backend.experts(Routing(3, 2), stacked, None), backend.router(floats[:3])
    return {
        "packed": backend.linear([blocks, floats], norm, gated="silu"),
        "dense": backend.linear([floats], norm, random(24)),
        "experts": lambda x: experts(x, router(x), torch.zeros_like(x)),
    }


@pytest.mark.parametrize("name", ["packed", "dense", "experts"])
def test_deterministic_sums_do_not_depend_on_the_batch(name, monkeypatch):
    sum_dots_in_order(monkeypatch)
    backend = triton(HALF, deterministic=True)
    operator = deterministic_operators(backend)[name]
    x = backend.activations(random(MAX_ROWS + 3 if name == "dense" or ON_GPU else 19, 512))
    whole = operator(x)
    close(whole, deterministic_operators(REFERENCE)[name](x.float().cpu()), HALF)
    for rows in [[len(x) - 1], [17, 3, 3, 0, 9, 18, 11, 2, 5]]:
        assert torch.equal(operator(x[rows]), whole[rows])


@pytest.mark.parametrize("name", ["packed", "dense", "experts"])
def test_deterministic_launches_differ_only_in_their_rows(name):
    """The interpreter cannot show that a card's sums are equal, but one compiled kernel's are."""
    backend = triton(HALF, deterministic=True)
    operator, forms = deterministic_operators(backend)[name], []

    def note(function, *arguments, grid, **options):
        given = dict(zip(function.arg_names, arguments, strict=True)) | options
        fixed = {key: value for key, value in given.items() if key not in ("rows", "parts")}
        forms[-1].add(str({key: getattr(value, "dtype", value) for key, value in fixed.items()}))

    with patch.object(type(matmul_kernel), "run", note), NoCublas():
        for rows in (1, 8, 9, 33, 65, MAX_ROWS, 2049):
            forms.append(set())
            operator(torch.empty(rows, 512, dtype=HALF, device=DEVICE))
    assert forms[0]
    assert all(each == forms[0] for each in forms)


class NoCublas(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert not re.search("mm|linear|matmul", function.overloadpacket.__name__)
        return function(*arguments, **options or {})


@pytest.mark.parametrize(("routing", "scores"), ROUTINGS)
def test_experts(routing, scores):
    dtype = HALF if scores == 8 else torch.float32
    close(mix(triton(dtype), routing, scores), mix(REFERENCE, routing, scores), dtype)


@pytest.mark.skipif(ON_GPU, reason="the other tests run bfloat16 on the card that is here")
@pytest.mark.parametrize(
    "options", ["86", *(pytest.param(f"{card} --all", marks=pytest.mark.long) for card in (86, 90))]
)
def test_the_compiled_matmul_agrees_in_bfloat16(options):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.run_compiled", *options.split()]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
