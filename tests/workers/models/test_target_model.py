"""Every architecture's forward pass against transformers, and trees against plain decoding."""

from functools import cache

import pytest
import torch
import transformers
from hypothesis import given, settings, strategies
from safetensors.torch import load_file, save_file

from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.checkpoints.targets.shapes_only import PUBLISHED, shapes_only
from paceline_workers.models.memory import MemoryPlan
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Request, Sampling
from tests import support
from tests.support import GOLDEN, GREEDY, PROMPT, TARGETS, ReplayLink, backend, edited, tiny_target
from tests.trees import ancestors, trees

BACKENDS = [backend(), Backend(torch.device("cpu"), torch.float32)]

FOLDERS = sorted(str(path.relative_to(TARGETS)) for path in TARGETS.glob("*/hf"))
FILES = sorted(str(path.relative_to(TARGETS)) for path in TARGETS.glob("*/*.gguf"))
Q4_K_M = "qwen35-q4km/model-Q4_K_M.gguf"
PAGES = [4, 0, 7, 2, 1, 6, 3, 5]

on_every_backend = pytest.mark.parametrize("on", BACKENDS, ids=lambda each: type(each).__name__)


@cache
def fixture_model(name, on):
    return TargetModel(open_target(str(TARGETS / name)), on, 512, 8, state_slots=2)


def forward(model, tokens, cuts, state_slot=0):
    """In pieces, over pages that are out of order."""
    pieces = []
    for begin, end in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        segment = Segment(PAGES, begin, chain(end - begin), state_slot, settled=True)
        residual, features = model.forward(
            torch.tensor(tokens[begin:end]), Layout([segment], model.backend.device)
        )
        pieces.append((model.logits(residual), features))
    return [torch.cat(part).cpu() for part in zip(*pieces, strict=True)]


def close(actual, expected, atol=2e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def check_against_transformers(folder, oracle, on):
    """Logits, and the residual entering every layer and leaving the last."""
    tokens, leaving = list(range(3, 43)), []
    text = oracle.get_decoder()
    text.norm.register_forward_pre_hook(lambda _, inputs: leaving.append(inputs[0]))
    with torch.no_grad():
        expected = oracle(torch.tensor([tokens]), output_hidden_states=True)
    model = TargetModel(open_target(str(folder)), on, 64, 8, range(len(text.layers) + 1))
    logits, features = forward(model, tokens, [17, 18])
    close(logits, expected.logits[0])
    residuals = torch.cat([*expected.hidden_states[:-1], *leaving], dim=-1)[0]
    close(features, residuals, atol=2e-5 * max(10, residuals.abs().max().item()))


@on_every_backend
@pytest.mark.parametrize("name", FOLDERS + FILES)
def test_logits(on, name):
    expected = load_file((TARGETS / name).parent / "expected.safetensors")
    logits, _ = forward(fixture_model(name, on), expected["input_ids"].tolist(), cuts=[21, 39, 40])
    close(logits, expected["logits"])


@pytest.mark.parametrize("name", sorted({*FOLDERS} - {"gptoss/hf"}))  # Its MXFP4 takes accelerate.
def test_taps_are_the_hidden_states_of_transformers(name):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        TARGETS / name, dtype=torch.float32, attn_implementation="eager"
    )
    check_against_transformers(TARGETS / name, oracle, backend())


@on_every_backend
def test_taps_come_in_the_order_asked(on):
    expected, taps = load_file(GOLDEN / "target" / "expected.safetensors"), [3, 0, 6, 1]
    logits, features = forward(TargetModel(tiny_target(), on, 512, 8, taps), PROMPT + GREEDY, [13])
    close(logits, expected["logits"], atol=1e-3)
    close(features, torch.cat([*expected["residual"][taps]], 1), atol=1e-3)


MOE = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
HYBRID = {
    "layer_types": ["full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 0]},
}
SAVED_BY_TRANSFORMERS = {
    "llama": {
        "attention_bias": True,
        "head_dim": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "mistral": {"sliding_window": 7},
    "qwen3_moe": MOE | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3_5_text": HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": HYBRID | MOE | {"shared_expert_intermediate_size": 12},
    "laguna": MOE
    | {"gating": False, "moe_router_logit_softcapping": 1.5, "shared_expert_intermediate_size": 12},
    "mixtral": {"num_local_experts": 3, "sliding_window": 7},
    "qwen3_next": HYBRID
    | MOE
    | {"mlp_only_layers": [1], "norm_topk_prob": False, "shared_expert_intermediate_size": 12},
    "phi3": {  # The context is within the original one, so these take the short factors.
        "head_dim": 8,
        "pad_token_id": 0,
        "original_max_position_embeddings": 64,
        "rope_scaling": {"type": "su", "short_factor": [1, 2, 3, 4], "long_factor": [9] * 4},
    },
    "gemma3_text": {
        "query_pre_attn_scalar": 7,
        "final_logit_softcapping": 2.0,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
    },
    "gemma4_unified_text": {  # The window holds the context, so heads of two shapes are paged.
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 1,
    },
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 5},
}


def random_oracle(model_type, **particular):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 40, "vocab_size": 50, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(model_type, **sizes | particular)
    oracle = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in oracle.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return oracle.eval()


@on_every_backend
@pytest.mark.parametrize("model_type", SAVED_BY_TRANSFORMERS)
def test_other_shapes_as_transformers_saves_them(on, model_type, tmp_path):
    oracle = random_oracle(model_type, **SAVED_BY_TRANSFORMERS[model_type])
    oracle.save_pretrained(tmp_path, max_shard_size="40KB")
    check_against_transformers(tmp_path, oracle, on)


@pytest.mark.parametrize(
    ("config", "suffix", "span"),
    [
        ({"quant_method": "fp8", "weight_block_size": [32, 20]}, "_scale_inv", (32, 20)),
        ({"quant_method": "fp8"}, "_scale", (99, 99)),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, 99)),
    ],
)
def test_fp8_experts_in_any_blocks(config, suffix, span, tmp_path):
    oracle, tensors = random_oracle("qwen3_moe", **MOE), {}
    oracle.save_pretrained(tmp_path / "plain")
    expanded = load_file(tmp_path / "plain" / "model.safetensors")
    for name, weight in expanded.items():
        if name.endswith("_proj.weight"):
            rows, columns = (torch.arange(n) // s for n, s in zip(weight.shape, span, strict=True))
            scale = 0.01 + torch.rand(rows[-1] + 1, columns[-1] + 1) / 50
            tensors[name] = (weight / scale[rows][:, columns]).to(torch.float8_e4m3fn)
            tensors[name + suffix] = scale.squeeze() if span == (99, 99) else scale
            tensors[name.replace(".weight", ".input_scale")] = torch.ones(())
            expanded[name] = tensors[name].float() * scale[rows][:, columns]
    folder = edited(tmp_path / "plain", tmp_path, {"quantization_config": config}, tensors)
    save_file({k: v.clone() for k, v in expanded.items()}, tmp_path / "expanded")
    (tmp_path / "expanded").replace(tmp_path / "plain" / "model.safetensors")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    check_against_transformers(folder, oracle, backend())


@on_every_backend
@pytest.mark.parametrize("name", [*FOLDERS, Q4_K_M])
@settings(max_examples=6)
@given(rounds=strategies.lists(trees, min_size=3, max_size=5), draws=strategies.randoms())
def test_trees_and_accepted_paths_give_the_logits_of_plain_decoding(on, name, rounds, draws):
    model, text = fixture_model(name, on), [5, 6]
    forward(model, text, [], state_slot=1)
    seen = []
    for parents in rounds:
        tokens = [draws.randrange(300) for _ in parents]
        layout = Layout([Segment(PAGES, len(text), parents, state_slot=1)], on.device)
        logits = model.logits(model.forward(torch.tensor(tokens), layout)[0]).cpu()
        path, other = (ancestors(parents, draws.randrange(len(parents))) for _ in range(2))
        model.keep(layout, torch.tensor(path[-1:]))
        seen += [
            (text + [tokens[node] for node in nodes], logits[nodes]) for nodes in (path, other)
        ]
        text = seen[-2][0]
    for tokens, logits in seen:
        plain, _ = forward(model, tokens, range(len(tokens) - len(logits), len(tokens)))
        close(logits, plain[-len(logits) :], atol=0 if on.kernels else 2e-4)


@pytest.mark.parametrize("name", ["laguna/hf", "qwen35moe/hf", "gemma4small/hf"])
def test_long_requests_that_share_state_slots_keep_their_text(name):
    """They go round the ring, are preempted, and take over the state slots of others."""
    target = open_target(str(TARGETS / name))
    tight = support.target_engine((), pages=32, max_num_seqs=2, chunk_rows=500, target=target)
    assert tight.model.memory.ring_pages < 20
    plain = {}
    for index, length in enumerate([260, 190, 3]):
        request = Request(str(index), (PROMPT * 30)[:length], 100, Sampling(1, seed=index))
        plain[request.id] = support.tokens_of(
            support.run(support.target_engine((), target=target), request)
        )
        tight.add(request, support.tree(9), ReplayLink([*request.prompt, *plain[request.id]]))
    assert {key: support.tokens_of(each) for key, each in support.finish(tight).items()} == plain
    assert tight.scheduler.preemptions


def test_a_ring_gives_the_logits_of_a_whole_cache(monkeypatch):
    target, tokens = open_target(str(TARGETS / "laguna/hf")), (PROMPT * 40)[:500]

    def logits():
        model, pieces = TargetModel(target, backend(), 512, 32), []
        for begin in range(0, 500, 250):
            layout = Layout(
                [Segment(range(32), begin, chain(250), settled=True)], torch.device("cpu")
            )
            pieces.append(
                model.logits(model.forward(torch.tensor(tokens[begin : begin + 250]), layout)[0])
            )
        return torch.cat(pieces), sum(len(each.keys) for each in model.rings)

    ringed, layers = logits()
    monkeypatch.setattr(MemoryPlan, "slides", lambda *_: False)
    assert (layers, logits()[1]) == (3, 0)
    assert torch.equal(ringed, logits()[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters", "token_kib", "state_slot_mib"),
    [
        ("Qwen3-8B", 8_190_735_360, 144, 0),
        ("Qwen3.6-27B", 26_895_998_464, 64, 150),
        ("Qwen3.6-35B-A3B", 34_660_610_688, 20, 63),
        ("Laguna-XS.2", 33_442_617_088, 40, 122),
        ("gemma-4-26B-A4B", 25_971_339_294, 20, 403),
        ("gpt-oss-20b", 20_914_757_184, 24, 9),
    ],
)
def test_real_dimensions_on_the_meta_device(name, parameters, token_kib, state_slot_mib):
    model = TargetModel(
        shapes_only(PUBLISHED[name]), Backend(torch.device("meta"), torch.bfloat16), 4096, 8
    )
    assert model.parameters == parameters
    assert model.memory.page_bytes(2) == 16 * token_kib * 1024
    assert round(model.memory.state_slot_bytes(2) / 2**20) == state_slot_mib
