"""What each drafter format says, what a user may override, and what is refused."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline_workers.checkpoints.drafters import open_block_drafter
from paceline_workers.checkpoints.drafters.writer import write_gguf
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.errors import PacelineError
from paceline_workers.models.rope import rope_angles
from tests.support import ABSENT, DSPARK, GOLDEN, ROOT, block_drafter, edited, tiny_target
from tests.workers.goldens import check_numbers

ZLAB, SWA, DOMINO, LAGUNA, DFLASH2, REDUCED = (
    GOLDEN / "drafters" / name
    for name in (
        "zlab_dflash",
        "zlab_dflash_swa",
        "domino",
        "laguna",
        "zlab_dflash2",
        "speculators_dflash",
    )
)
LUCEBOX, LLAMACPP = GOLDEN / "gguf/lucebox_dflash.gguf", GOLDEN / "gguf/llamacpp_dspark.gguf"
LUCEBOX_DOMINO = GOLDEN / "drafters/lucebox_domino/model.gguf"
LUCE = "qwen35-dflash-draft.dflash"
NO_CONFIDENCE = {"conf_proj.weight": ABSENT, "conf_proj.bias": ABSENT}


def opened(path, heads=None, **overrides):
    return open_block_drafter(str(path), tiny_target().config, Overrides(**overrides), heads).config


def masks(config):
    return [(layer.causal, layer.sliding_window) for layer in config.stack.attentions]


@pytest.mark.parametrize(
    ("source", "config", "tensors", "message"),
    [
        (
            DSPARK,
            {},
            {"markov_head.markov_w1.weight": ABSENT},
            "markov_rank is 16.*markov_w1.weight is absent",
        ),
        (
            DSPARK,
            {"enable_confidence_head": False},
            {},
            "enable_confidence_head is False.*confidence_head.proj.weight is present",
        ),
        (
            DSPARK,
            {"markov_rank": 0, "enable_confidence_head": False},
            {},
            "markov_rank is 0.*markov_w1.weight is present",
        ),
        (DSPARK, {"markov_rank": 0}, {}, "markov_rank"),
        (
            DSPARK,
            {},
            {"norm.weight": torch.ones(64, 1)},
            r"norm.weight has shape \[64, 1\].*\[64\]",
        ),
        (DSPARK, {}, {"d2t": torch.zeros(272, dtype=torch.int64)}, "d2t"),
        (DSPARK, {"target_layer_ids": ABSENT}, {}, "lacks target_layer_ids"),
        (DSPARK, {"mask_token_id": ABSENT}, {}, "lacks mask_token_id.*--drafter-mask-token-id"),
        (DSPARK, {"mask_token_id": 272}, {}, "is 272, outside the vocabulary of 272"),
        (DSPARK, {"hidden_size": 128}, {}, "width is 128 and the target's 64"),
        (DSPARK, {"target_layer_ids": [0, 2, 6]}, {}, "layer 6 and the target has 6"),
        (DSPARK, {"num_target_layers": 36}, {}, "is 36 and the target has 6"),
        (DSPARK, {"vocab_size": 300}, {}, "vocabulary has 300 tokens and the target's 272"),
        (DSPARK, {"markov_head_type": "lstm"}, {}, "markov_head_type.*'lstm'"),
        (
            ZLAB,
            {},
            {"fc.weight": ABSENT, "fc.weight_packed": torch.ones(1)},
            "lacks the tensor fc.weight and has the unexpected tensor fc.weight_packed",
        ),
        (ZLAB, {"architectures": ["DFlash2DraftModel"]}, {}, "selector_rank: Field required"),
        (ZLAB, {"projector_type": "domino"}, {}, "gru_hidden_dim: Field required"),
        (ZLAB, {"is_neox_style": False}, {}, "is_neox_style"),
        (ZLAB, {"layer_types": ["sliding_attention"] * 2}, {}, "lacks sliding_window"),
        (ZLAB, {"partial_rotary_factor": 0.5}, {}, "only part of each head"),
        (
            ZLAB,
            {"dflash_config": {"attention_value_scale": 0.7}},
            {},
            "attention_value_scale.*0.7",
        ),
        (ZLAB, {"dflash_config": {"draft_passes": 2}}, {}, "draft_passes is 2, which"),
        (ZLAB, {"dflash_config": {"attention_mode": "mla"}}, {}, "attention_mode is 'mla'"),
        (ZLAB, {"dflash_config": {"causal_head": "both"}}, {}, "causal_head.*'both'"),
        (ZLAB, {"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping is 50.0"),
        (ZLAB, {"draft_shift": True}, {}, "draft_shift is True"),
        (ZLAB, {"add_swa_attention_sink_bias": True}, {}, "sink_bias is True"),
        (REDUCED, {"transformer_layer_config": {"residual_multiplier": 0.2}}, {}, "residual_mul"),
        (LLAMACPP, {"dflash.attention.scale": 0.5}, {}, "dflash.attention.scale is 0.5"),
        (ZLAB, {"model_type": "gemma4_text"}, {}, "gemma4_text"),
        (ZLAB, {"layer_types": ["full_attention"]}, {}, "has 1 entries, but there are 2"),
        (ZLAB, {}, {"fc.weight": torch.ones(64, 192).char()}, "fc.weight is of type I8"),
        (DOMINO, {"dflash_config": {"use_bias_gate": True}}, {}, "use_bias_gate is True"),
        (DOMINO, {}, {"embed_proj.2.weight": ABSENT}, "lacks the tensor embed_proj.2.weight"),
        (LAGUNA, {}, {"aux_hidden_norms.1.weight": ABSENT}, "lacks the tensor aux_hidden_norms.1"),
        (LAGUNA, {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}, {}, r"calls for \[1, 3, 6\]"),
        (DFLASH2, {"dflash_config": {"conv_group_size": 7}}, {}, "7 does not divide 64"),
        (ZLAB, {"rope_theta": ABSENT}, {}, "rope_theta: Field required"),
        (ZLAB, {"sliding_window": 2**32 - 1}, {}, "sliding_window.*less than"),
        (
            REDUCED,
            {"speculators_model_type": "dspark"},
            {},
            "DSpark head is True.*markov_w1.weight is absent",
        ),
        (REDUCED, {}, {"d2t": ABSENT}, "lacks the tensor d2t"),
        (REDUCED, {"speculators_model_type": "peagle"}, {}, "peagle is not a drafter"),
        (
            GOLDEN / "gguf/llamacpp_bad_confidence_true_no_markov.gguf",
            {},
            {},
            "dflash.confidence_head is True.*is absent",
        ),
        (
            GOLDEN / "gguf/llamacpp_bad_confidence_false_with_head.gguf",
            {},
            {},
            "dflash.confidence_head is False.*conf_proj.weight is present",
        ),
        (GOLDEN / "gguf/lucebox_dflash_stale_mask.gguf", {}, {}, "is 248070, outside"),
        (
            LLAMACPP,
            {"dflash.has_confidence_head": ABSENT, "dflash.confidence_head": False},
            NO_CONFIDENCE,
            "is False.*markov_w1.weight is present",
        ),
        (LLAMACPP, {}, {"markov_w2.weight": ABSENT}, "lacks the tensor markov_w2.weight"),
        (LLAMACPP, {"dflash.block_size": "eight"}, {}, "block_size.*'eight'"),
        (LLAMACPP, {"dflash.target_layers": ABSENT}, {}, "lacks the key dflash.target_layers"),
        (LLAMACPP, {"dflash.decoder_arch": "laguna"}, {}, "lacks the tensor blk.0.attn_gate"),
        (LLAMACPP, {"paceline.format_version": 3}, {}, "format version 3"),
        (
            LLAMACPP,
            {"paceline.lineage": "domino"},
            {},
            "is domino, but the tensors are those of dspark",
        ),
        (
            LUCEBOX_DOMINO,
            {},
            {"dflash.domino.start": np.ones((1, 24), "f")},
            r"dflash.domino.start has shape \[1, 24\].*\[24\]",
        ),
        (
            LUCEBOX_DOMINO,
            {},
            {"dflash.domino.head.b1": np.ones((16, 1), "f")},
            r"b1 has shape \[16, 1\]",
        ),
        (
            LUCEBOX_DOMINO,
            {},
            {"dflash.domino.head.b2": ABSENT},
            "lacks the tensor dflash.domino.head.b2",
        ),
        (
            LUCEBOX_DOMINO,
            {f"{LUCE}.domino.enabled": 0},
            {},
            "domino.enabled is 0.*start is present",
        ),
        (
            LUCEBOX_DOMINO,
            {f"{LUCE}.domino.emb_dim": 9},
            {},
            r"emb_dim is 9.*w1 has shape \[16, 88\]",
        ),
        (LUCEBOX, {f"{LUCE}.dspark.enabled": 1}, {}, "dspark.enabled is 1.*markov.w1 is absent"),
        (LUCEBOX, {"general.architecture": "other-dflash-draft"}, {}, "other-dflash-draft"),
    ],
)
def test_refusals(tmp_path, source, config, tensors, message):
    with pytest.raises(PacelineError, match=f"a model.*{message}"):
        opened(edited(source, tmp_path, config, tensors))


def test_ids_given_as_offsets_are_refused(tmp_path):
    with pytest.raises(PacelineError, match="d2t must name 160 different tokens"):
        block_drafter(edited(REDUCED, tmp_path, tensors={"d2t": torch.arange(160)}))


@pytest.mark.parametrize(
    ("source", "config", "first_row"),
    [
        (DSPARK, {"sample_from_anchor": False}, 1),
        (ZLAB, {"dflash_config": {"sample_from_anchor": True}}, 0),
        (DOMINO, {"sample_from_anchor": False}, 1),
        (GOLDEN / "drafters/speculators_dspark", {"sample_from_anchor": ABSENT}, 0),
        (LLAMACPP, {"dflash.sample_from_anchor": False}, 1),
        (LLAMACPP, {"dflash.sample_from_anchor": ABSENT}, 0),
    ],
)
def test_a_stated_first_row_wins_over_the_head(tmp_path, source, config, first_row):
    assert opened(edited(source, tmp_path, config)).first_row == first_row


@pytest.mark.parametrize("confident", [False, True])
def test_without_a_flag_the_tensors_decide(tmp_path, confident):
    path = edited(
        LLAMACPP,
        tmp_path,
        {"dflash.has_confidence_head": ABSENT},
        {} if confident else NO_CONFIDENCE,
    )
    assert opened(path).head.enable_confidence_head == confident


def test_specforge_names(tmp_path):
    tensors = load_file(f"{DSPARK}/model.safetensors")
    heads = [name for name in tensors if "_head." in name and name != "lm_head.weight"]
    renamed = {f"logit_head.{name}": tensors[name] for name in heads} | dict.fromkeys(heads, ABSENT)
    config = {"architectures": ["DFlashDraftModel"], "markov_rank": ABSENT}
    config["dflash_config"] = {"projector_type": "dspark", "markov_rank": 16}
    check_numbers(block_drafter(edited(DSPARK, tmp_path, config, renamed)), "deepspec_dspark")


@pytest.mark.parametrize(
    ("source", "config", "case"),
    [
        (
            DFLASH2,
            {"architectures": ["DFlashDraftModel"], "attention_value_scale": 1.0},
            "zlab_dflash2",
        ),
        (
            DSPARK,
            dict.fromkeys(["markov_rank", "enable_confidence_head"], ABSENT),
            "deepspec_dspark",
        ),
        (DFLASH2, {"layer_types": ABSENT, "max_window_layers": 0}, "zlab_dflash2"),
        (
            ZLAB,
            {"_name_or_path": "x", "num_anchors": 9, "routed_scaling_factor": 2.5, "top_k": 50}
            | {"residual_multiplier": 1.0, "attn_logit_softcapping": None}
            | {"dflash_config": {"causal_head": False, "loss_decay_gamma": 7, "new": False}},
            "zlab_dflash",
        ),
    ],
)
def test_other_spellings(tmp_path, source, config, case):
    check_numbers(block_drafter(edited(source, tmp_path, config)), case)


def test_the_confidence_row_as_llama_quantize_writes_it(tmp_path):
    (row,) = next(t.data for t in gguf.GGUFReader(LLAMACPP).tensors if t.name == "conf_proj.weight")
    check_numbers(
        block_drafter(edited(LLAMACPP, tmp_path, {}, {"conf_proj.weight": row})), "deepspec_dspark"
    )


def test_a_window_that_lucebox_dropped(tmp_path):
    converted = tmp_path / "converted.gguf"
    write_gguf(converted, open_block_drafter(str(LUCEBOX), None), "name", "bf16")
    assert "runs with none" in open_block_drafter(str(converted), None).doubts[0]
    assert opened(converted, window=7) == opened(LUCEBOX, window=7)
    keys = [f"qwen35-dflash-draft.attention.sliding_window{end}" for end in ("", "_pattern")]
    laguna = edited(GOLDEN / "gguf/lucebox_laguna.gguf", tmp_path, dict.fromkeys(keys, ABSENT))
    assert masks(opened(laguna)) == [(True, 2048), (False, None)]


def test_default_taps(tmp_path):
    assert opened(edited(LUCEBOX, tmp_path, {f"{LUCE}.target_layer_ids": ABSENT})).taps == (2, 4, 6)
    two = {"fc.weight": torch.ones(64, 128)}
    assert opened(
        edited(ZLAB, tmp_path, {"dflash_config": {"target_layer_ids": ABSENT}}, two)
    ).taps == (2, 4)


def test_overrides():
    config = opened(SWA, mask_token_id=0, block_size=5, first_row=0, rope_theta=5e5, window=7)
    assert (config.mask_token_id, config.num_drafts) == (0, 5)
    assert config.stack.attentions[1].rope.rope_theta == 5e5
    assert masks(config) == [(True, 7), (False, None)]
    assert masks(opened(LUCEBOX, window=7)) == [(True, 7), (False, None)]
    assert masks(opened(ZLAB, window=7)) == [(False, 7), (False, 7)]


@pytest.mark.parametrize(
    "config",
    [
        {"dflash_config": {"use_swa": True, "swa_window_size": 3, "input_embedding_scale": 2.0}},
        {"is_causal": True, "dflash_config": {"causal": False}},
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8,
                "original_max_position_embeddings": 64,
            }
        },
        {"rope_scaling": {"type": "yarn", "factor": 4, "attention_factor": 1.0, "truncate": False}},
    ],
)
def test_convert_loses_nothing(tmp_path, config):
    source = open_block_drafter(edited(ZLAB, tmp_path, config), None)
    write_gguf(tmp_path / "out.gguf", source, "name", "bf16")
    before, after = source.config, opened(tmp_path / "out.gguf")
    assert after.model_dump(exclude={"stack"}) == before.model_dump(exclude={"stack"})
    assert masks(after) == masks(before) != masks(opened(ZLAB)) or "rope_scaling" in config
    old, new = before.stack.attentions[0], after.stack.attentions[0]
    assert not old.sliding_window or new.window_rule == old.window_rule
    torch.testing.assert_close(*(rope_angles(each.rope, 32, 64) for each in (old, new)))


@pytest.mark.parametrize("name", ["dflash", "dflash_swa", "dflash_yarn", "dspark_d2t", "dflash2"])
def test_convert_says_what_llama_cpp_says_in_its_words(tmp_path, name):
    theirs = gguf.GGUFReader(GOLDEN / f"gguf/llamacpp_{name}.gguf")
    folder = "speculators_dspark_legacy" if "d2t" in name else f"zlab_{name}"
    write_gguf(
        tmp_path / "out.gguf",
        open_block_drafter(str(GOLDEN / "drafters" / folder), None),
        "",
        "bf16",
    )
    ours = gguf.GGUFReader(tmp_path / "out.gguf")
    assert {t.name: list(t.shape) for t in ours.tensors} == {
        t.name: list(t.shape) for t in theirs.tensors
    }
    for key in [key for key in theirs.fields if key.startswith("dflash.")]:
        assert ours.fields[key].contents() == theirs.fields[key].contents()
    assert {"dflash.sample_from_anchor", "dflash.has_confidence_head"} <= set(ours.fields)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_head_from_a_side_file(tmp_path, suffix):
    names = {
        "start": "start",
        "gru.weight_ih": "gru.weight_ih_l0",
        "gru.weight_hh": "gru.weight_hh_l0",
    }
    names |= {"gru.bias_ih": "gru.bias_ih_l0", "gru.bias_hh": "gru.bias_hh_l0"}
    names |= {f"head.w{n}": f"head.W{n}.weight" for n in "12"} | {
        f"head.b{n}": f"head.W{n}.bias" for n in "12"
    }
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(LUCEBOX_DOMINO).tensors}
    head = {
        f"domino_{new}": torch.tensor(stored[f"dflash.domino.{old}"]) for old, new in names.items()
    }
    side, removed = tmp_path / f"heads{suffix}", {f"dflash.domino.{old}": ABSENT for old in names}
    save = torch.save if suffix == ".pt" else save_file
    save(head, side)
    bare = edited(LUCEBOX_DOMINO, tmp_path, {f"{LUCE}.domino.enabled": ABSENT}, removed)
    write_gguf(tmp_path / "whole.gguf", open_block_drafter(bare, None, heads=side), "name", "bf16")
    check_numbers(block_drafter(tmp_path / "whole.gguf"), "lucebox_domino")

    with pytest.raises(PacelineError, match="already has a head"):
        opened(DOMINO, side)
    save(head | {"domino_start": torch.ones(1, 24)}, side)
    with pytest.raises(PacelineError, match=r"heads.*domino_start has shape \[1, 24\]"):
        opened(bare, side)


def test_a_drafter_of_format_version_1_opens_whole():
    checkpoint = open_block_drafter(str(ROOT / "tests/data/drafter-format-1.gguf"), None)
    config = checkpoint.config
    assert checkpoint.format == "Paceline GGUF 1"
    assert (config.taps, config.first_row, masks(config)) == (
        (4, 16, 26, 30),
        0,
        [(False, 256)] * 2,
    )
    assert str(config.head) == "vanilla Markov of rank 128, with confidence"
