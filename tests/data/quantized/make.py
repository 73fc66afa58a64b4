"""Quantises a model with each maker's own tool, and scores some tokens with that maker's reader.

Without --model, it makes the fixtures in this folder from a tiny random Qwen3.

It was run with transformers 5.21.0, llmcompressor 0.15.0, compressed-tensors 0.20.1, autoawq 0.2.9,
auto-gptq 0.7.1, gptqmodel 7.7.0 and nvidia-modelopt 0.49.0, all installed with --no-deps. It needs
no GPU.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

TINY = {
    "vocab_size": 32,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "intermediate_size": 128,
}


@dataclass
class Job:
    source: str
    tokenizer: object
    calibration: torch.Tensor
    tokens: torch.Tensor
    group: int
    tiny: bool = True
    folder: Path | None = None


def load(source, dtype=torch.float32, **keys):
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **keys).eval()


def linears(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def open_without_init(package):
    """These packages begin by importing every model, which takes one version of transformers."""
    sys.modules.setdefault(package, module_from_spec(find_spec(package)))


def round_to_nearest(linear, group):
    """In place, to 4 bits. Returns the scales and the zero points."""
    open_without_init("auto_gptq")
    from auto_gptq.quantization import Quantizer

    (grid := Quantizer()).configure(4, perchannel=True, sym=False)
    grid.find_params(groups := linear.weight.data.view(-1, group), weight=True)
    linear.weight.data = grid.quantize(groups).view_as(linear.weight)
    return (each.view(linear.out_features, -1) for each in (grid.scale, grid.zero))


def save_packed(job, model, modules, stated):
    """As AutoAWQ and AutoGPTQ save a model. Their modules then take the place of its own."""
    for name, module in modules.items():
        model.set_submodule(name, module)
    tensors = {
        name: (each.half() if each.dtype in (torch.float32, torch.bfloat16) else each).contiguous()
        for name, each in model.state_dict().items()
        if not (name == "lm_head.weight" and model.config.tie_word_embeddings)
    }
    model.config.quantization_config = stated
    model.config.save_pretrained(job.folder)
    save_file(tensors, job.folder / "model.safetensors", {"format": "pt"})


def llm_compressor(job, scheme, method=None, **weights):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from transformers import CompressedTensorsConfig

    scheme = preset_name_to_scheme(scheme, ["Linear"])
    if scheme.weights.type == "int" and scheme.weights.group_size:
        weights["group_size"] = job.group
    scheme.weights = scheme.weights.model_copy(update=weights)
    keys = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    recipe = [(GPTQModifier if method == "gptq" else QuantizationModifier)(**keys)]
    if method == "awq":
        recipe.insert(0, AWQModifier(n_grid=4))
    calibrated = method or (scheme.input_activations and not scheme.input_activations.dynamic)
    batches = [{"input_ids": ids[None]} for ids in job.calibration]
    model = load(job.source, torch.float32 if method else torch.bfloat16)
    dataset = torch.utils.data.DataLoader(batches, batch_size=None) if calibrated else None
    with patch("torch.Tensor.pin_memory", lambda tensor: tensor):  # It assumes a GPU.
        oneshot(model=model, processor=job.tokenizer, recipe=recipe, dataset=dataset)
    (model.bfloat16() if method else model).save_pretrained(job.folder, save_compressed=True)
    model = load(job.folder, quantization_config=CompressedTensorsConfig(run_compressed=False))
    for module in model.modules():  # A fixture is compared closely, so only weights are rounded.
        module.quantization_enabled = not job.tiny
    return model.float()


def autoawq(job):
    open_without_init("awq")
    from awq.modules.linear import gemm
    from awq.utils.packing_utils import dequantize_gemm

    model, modules = load(job.source), {}
    for name, linear in linears(model).items():
        scales, zeros = (each.T for each in round_to_nearest(linear, job.group))
        modules[name] = gemm.WQLinear_GEMM.from_linear(linear, 4, job.group, False, scales, zeros)
    stated = {"bits": 4, "group_size": job.group, "version": "gemm", "zero_point": True}
    save_packed(job, model, modules, {"quant_method": "awq", **stated})
    model = load(job.source)
    for name, each in modules.items():  # As its `forward` does without a GPU, but in float32.
        weight = dequantize_gemm(each.qweight, each.qzeros, each.scales.float(), 4, job.group)
        model.get_submodule(name).weight.data = weight.T
    return model


def autogptq(job, bits, ordered, symmetric):
    open_without_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    model, modules = load(job.source), {}
    solvers = {name: GPTQ(linear) for name, linear in linears(model).items()}
    for solver in solvers.values():
        solver.quantizer.configure(bits, perchannel=True, sym=symmetric)
        solver.layer.register_forward_hook(lambda _, x, y, to=solver: to.add_batch(x[0], y))
    model(job.calibration)
    for name, solver in solvers.items():
        with patch("torch.cuda.synchronize"):
            found = solver.fasterquant(percdamp=0.1, group_size=job.group, actorder=ordered)
        modules[name] = QuantLinear(bits, job.group, solver.columns, solver.rows, False)
        modules[name].pack(solver.layer, *found)
        modules[name].half()
    stated = {"bits": bits, "group_size": job.group, "desc_act": ordered, "sym": symmetric}
    save_packed(job, model, modules, {"quant_method": "gptq", **stated})
    return model.float()


def gptqmodel(job, version):
    unused = ["logbar", "pcre", "device_smi", "tokenicer", "defuser"]
    unused += [
        f"gptqmodel.{part}" for part in ("looper.named_module", "utils.importer", "utils.hf")
    ]
    unused += [f"gptqmodel.quantization.{part}" for part in ("foem", "gptaq", "gptq", "rtn")]
    unused += [f"gptqmodel.nn_modules.qlinear.exllamav2{part}" for part in ("", "_awq")]
    sys.modules.update(dict.fromkeys(unused, MagicMock()))
    open_without_init("gptqmodel")
    vars(sys.modules["gptqmodel"]).update(DEBUG_ON=False, DEVICE_THREAD_POOL=None)
    open_without_init("gptqmodel.models")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    model, modules, stated = load(job.source), {}, {"bits": 4, "group_size": job.group}
    for name, linear in linears(model).items():
        linear.weight.data[1::5] = linear.weight.data[1::5].abs() / 4  # Their zero points are 0.
        scales, zeros = round_to_nearest(linear, job.group)
        each = TorchLinear(4, job.group, False, False, linear.in_features, linear.out_features)
        each.pack_original(linear, scales, zeros, each.g_idx)
        each.scales, modules[name] = each.scales.float(), each
        linear.weight.data = each.dequantize_weight().T.float()
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(each, SimpleNamespace(bits=4, pack_dtype=None))
    expected = scores(model, job.tokens)
    stated |= {"quant_method": "gptq", "checkpoint_format": version, "sym": False}
    save_packed(job, model, modules, stated)
    return expected


def qwen_fp8(job):
    """transformers' own conversions, to and from the layout of Qwen's and DeepSeek's files."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    stated = FineGrainedFP8Config(weight_block_size=(32, 64), modules_to_not_convert=["lm_head"])
    model = load(job.source)
    model.config.quantization_config = stated.to_dict()
    model.config.save_pretrained(job.folder)
    tensors = load_file(Path(job.source, "model.safetensors"))
    matrices = {name: each for name, each in tensors.items() if name.endswith("_proj.weight")}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=stated)).convert(matrices)
    save_file(tensors, job.folder / "model.safetensors", {"format": "pt"})
    return load(job.folder, quantization_config=FineGrainedFP8Config(dequantize=True)).float()


def modelopt(job, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = load(job.source, torch.bfloat16)
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(job.calibration))
    export_hf_checkpoint(model, export_dir=job.folder)
    model, tensors = load(job.source), load_file(job.folder / "model.safetensors")
    for name, linear in linears(model).items():  # Its whole reader needs a GPU.
        weight, scale, second = (
            tensors.get(f"{name}.weight{x}") for x in ("", "_scale", "_scale_2")
        )
        kind, blocks = (FP8QTensor, None) if second is None else (NVFP4QTensor, {-1: 16})
        stored = kind(linear.weight.shape, torch.float32, weight)
        linear.weight.data = stored.dequantize(scale=scale, double_scale=second, block_sizes=blocks)
    return model


RECIPES = {
    "fp8-channel": partial(llm_compressor, scheme="FP8_DYNAMIC"),
    "awq": partial(llm_compressor, scheme="W4A16_ASYM", method="awq"),
    "gptq": partial(llm_compressor, scheme="W4A16", method="gptq"),
    "autoawq": autoawq,
    "autogptq-ordered": partial(autogptq, bits=4, ordered=True, symmetric=False),
    "autogptq-8": partial(autogptq, bits=8, ordered=False, symmetric=True),
    "gptqmodel-v1": partial(gptqmodel, version="gptq"),
    "gptqmodel-v2": partial(gptqmodel, version="gptq_v2"),
    "qwen-fp8": qwen_fp8,
    "fp8-tensor": partial(llm_compressor, scheme="FP8"),
    "fp8-block": partial(llm_compressor, scheme="FP8_BLOCK", block_structure=[48, 64]),
    "w8a16": partial(llm_compressor, scheme="W8A16"),
    "w8a8": partial(llm_compressor, scheme="W8A8"),
    "nvfp4": partial(llm_compressor, scheme="NVFP4A16"),
    "mxfp4": partial(llm_compressor, scheme="MXFP4A16"),
    "mxfp8": partial(llm_compressor, scheme="MXFP8A16"),
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
}


def scores(model, tokens):
    """The log-probability of each token but the first."""
    each = [
        model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None]) for ids in tokens
    ]
    return torch.stack(each)[..., 0]


def real_job(model, prompts):
    """Tokens 0 to 511 of the prompts calibrate, and 1,024 to 2,047 are scored."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [json.loads(line)["prompt"] for line in prompts.read_bytes().splitlines()[:200]]
    ids = torch.tensor(tokenizer("\n\n".join(texts)).input_ids[:2048])
    return Job(model, tokenizer, ids[:512].view(2, 256), ids[1024:].view(2, 512), 64, tiny=False)


def tiny_job(scratch):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **TINY))
    model.bfloat16().save_pretrained(scratch)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    return Job(scratch, tokenizer, torch.randint(32, (2, 128)), torch.randint(32, (1, 24)), 32)


@torch.no_grad()
def make(job, name, out):
    """A recipe returns the model as its maker reads it, or that model's scores."""
    job.folder = out / name
    read = RECIPES[name](job)
    log_probs = read if torch.is_tensor(read) else scores(read, job.tokens)
    expected = {"input_ids": job.tokens, "log_probs": log_probs}
    save_file(expected, job.folder / "expected.safetensors")
    for unread in ("recipe.yaml", "generation_config.json"):
        (job.folder / unread).unlink(missing_ok=True)
    if not job.tiny:
        job.tokenizer.save_pretrained(job.folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--model")
    parser.add_argument("--prompts", type=Path, help='lines of {"prompt": ...}, for --model')
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        job = real_job(options.model, options.prompts) if options.model else tiny_job(scratch)
        for name in options.recipes:
            make(job, name, options.out)


if __name__ == "__main__":
    main()
