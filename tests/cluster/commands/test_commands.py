"""The commands, as a user types them."""

import json
import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.commands.support.prompts import BUILT_IN, read_prompts
from paceline.deployments import launch
from paceline_workers.checkpoints.drafters import open_drafter
from paceline_workers.training.recipe import QUICK
from tests.cluster.harness import Server
from tests.end_to_end.cluster import free_port
from tests.support import DSPARK, GOLDEN, GREEDY, PROMPT, STEPWISE, TARGETS, TINY, edited

STALE = GOLDEN / "gguf" / "lucebox_dflash_stale_mask.gguf"
IDS = ",".join(map(str, PROMPT))


def test_generate(paceline):
    options = ["--drafter", DSPARK, "--dtype", "float32", "--max-tokens", 20, "--prompt-ids", IDS]
    reply = json.loads(
        paceline("generate", TINY, *options, "--speculation", "tree", "--budget", 5, "--json")
    )
    assert reply["choices"][0]["token_ids"] == GREEDY[:20]
    assert len(reply["speculation"]["trace"][0]["tokens"]) == 5
    assert paceline("generate", TINY, *options) == reply["choices"][0]["text"] + "\n"


@pytest.mark.parametrize(
    ("model", "drafter"),
    [(TARGETS / "qwen35moe" / "hf", "mtp"), (TINY, STEPWISE / "eagle3_speculators")],
    ids=["mtp", "eagle3"],
)
def test_generate_in_q8_0_with_a_stepwise_drafter(paceline, model, drafter):
    options = [model, "--prompt-ids", IDS, "--max-tokens", 20, "--temperature", 2, "--seed", 1]
    drafting = ["--drafter", drafter, "--speculation", "tree", "--budget", 16]
    drafted, plain = (
        json.loads(paceline("generate", *options, *more, "--json"))
        for more in (drafting, ["--drafter", "none"])
    )
    assert drafted["choices"] == plain["choices"]
    assert drafted["speculation"]["accepted"] > 0


def check_runs(path, modes, concurrencies):
    runs = json.loads(path.read_text())["runs"]
    assert [(run["concurrency"], run["mode"]) for run in runs] == [
        (c, m) for c in concurrencies for m in modes
    ]
    for run in runs:
        assert run["texts_agreeing"] == run["requests"] == max(12, run["concurrency"])
        assert run["tokens_per_round"] == pytest.approx(1 + sum(run["acceptance_by_position"]))
        assert all(0 <= each["p50"] <= each["p99"] for each in run["latencies_ms"].values())
        assert run["mode"] != "off" or run["tokens_per_round"] == run["ratio_to_plain"] == 1
        assert run["mode"] != "tree:7" or run["tokens_per_round"] > 1


@pytest.mark.slow
def test_bench(paceline, tmp_path):
    options = ["--max-tokens", 24, "--concurrency", "1,16", "--json", tmp_path / "runs.json"]
    assert "tree:7" in paceline("bench", TINY, *options, "--plot", tmp_path / "a plot.svg")
    assert "tree:7" in (tmp_path / "a plot.svg").read_text()
    check_runs(tmp_path / "runs.json", ["off", "chain:3", "tree:7", "auto"], [1, 16])


def test_bench_against_a_server(paceline, tmp_path):
    with Server(model=TINY, drafter="lookup") as server:
        options = ["--modes", "off,tree:7", "--temperature", 0.05, "--max-tokens", 24]
        paceline("bench", "--url", f"{server.url}/v1", *options, "--json", tmp_path / "runs.json")
        assert "answered 404" in paceline("bench", "other", "--url", server.url)
    check_runs(tmp_path / "runs.json", ["off", "tree:7"], [1])


@pytest.mark.slow
def test_train_makes_a_drafter_that_generate_uses(paceline, tmp_path):
    out = tmp_path / "my drafter.gguf"
    paceline("train", TINY, "--prompts", BUILT_IN, "--out", out, "--max-tokens", 24, "--epochs", 30)
    assert list(tmp_path.iterdir()) == [out]
    options = ["--prompt", read_prompts(BUILT_IN)[0].prompt, "--max-tokens", 24, "--json"]
    reply = json.loads(
        paceline(
            "generate", TINY, "--drafter", out, "--speculation", "chain", "--budget", 5, *options
        )
    )
    assert reply["speculation"]["accepted"] >= 8


@pytest.mark.slow
def test_train_writes_its_own_prompts_and_ends_with_a_measurement(paceline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["train", TINY, "--max-prompts", 6, "--max-tokens", 12, "--keep-work"]
    *table, command = paceline(*options, "--minutes", 90, "--layers", 2).splitlines()
    (auto,) = (line.split() for line in table if "auto" in line)
    assert (float(auto[-2]) >= 1, auto[-1]) == (True, "12/12")
    assert command.endswith("--drafter drafter.gguf+lookup")
    config = open_drafter("drafter.gguf", None).config
    assert (len(config.stack.layers), config.block_size) == (2, QUICK.block_size)
    (written,) = tmp_path.glob("drafter.gguf.work/prompts-*.json")
    assert len(set(json.loads(written.read_text())["prompts"])) == 6


@pytest.mark.slow
def test_train_out_of_time_cuts_every_stage_short(paceline, tmp_path):
    out = tmp_path / "drafter.gguf"
    options = ["--out", out, "--max-tokens", 12, "--epochs", 1000, "--keep-work"]
    assert "1/1" in paceline("train", TINY, "--minutes", 1e-6, *options)
    assert 4 <= len(list(tmp_path.glob("*.work/answers/*"))) <= 64
    (checkpoint,) = tmp_path.glob("*.work/*.pt")
    assert torch.load(checkpoint)["step"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "head", "cases"),
    [
        ("qwen35-q4km/model-Q4_K_M.gguf", "none", [(0, 0)]),
        ("laguna/hf", "domino", [(0, 0), (2, 0.8)]),
    ],
)
def test_a_trained_pair_keeps_the_text(paceline, tmp_path, target, head, cases):
    out, target = tmp_path / "drafter.gguf", TARGETS / target
    options = ["--max-prompts", 3, "--max-tokens", 32, "--epochs", 120, "--head", head]
    paceline("train", target, "--prompts", BUILT_IN, "--out", out, *options)
    assert {"none": "dflash"}.get(head, head) in paceline("inspect", out, "--target", target)
    for index, temperature in cases:  # Random weights teach nothing beyond the training answers.
        options = [
            "--prompt",
            read_prompts(BUILT_IN, 3)[index].prompt,
            "--max-tokens",
            48,
            "--json",
        ]
        options += ["--drafter", out, "--temperature", temperature, "--seed", index, "--budget", 5]
        plain, *drafted = (
            json.loads(paceline("generate", target, *options, "--speculation", mode))
            for mode in ("off", "chain", "tree")
        )
        for reply in drafted:
            assert reply["choices"] == plain["choices"]
            assert 0 < reply["speculation"]["accepted"] < reply["speculation"]["drafted"]


@pytest.mark.parametrize("outtype", ["bf16", "Q8_0"])
def test_convert_writes_the_overrides_in(paceline, tmp_path, outtype):
    out = tmp_path / "a drafter.gguf"
    paceline("convert", STALE, out, "--drafter-mask-token-id", 259, "--outtype", outtype)
    assert list(tmp_path.iterdir()) == [out]
    assert outtype.upper() in paceline("inspect", out)
    options = ["--prompt-ids", IDS, "--max-tokens", 20, "--speculation", "chain", "--budget", 7]
    options += ["--dtype", "float32", "--json"]
    converted, overridden = (
        json.loads(paceline("generate", TINY, "--drafter", *drafter, *options))["speculation"]
        for drafter in ([out], [STALE, "--drafter-mask-token-id", 259])
    )
    assert converted == overridden
    assert converted["accepted"] > 10


def test_convert_leaves_the_old_file_if_it_fails(paceline, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    out = tmp_path / "drafter.gguf"
    out.write_text("old")
    monkeypatch.setattr("gguf.GGUFWriter.write_tensors_to_file", fill_the_disk)
    assert "No space left" in paceline("convert", DSPARK, out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_inspect(paceline, tmp_path):
    drafter = paceline(
        "inspect", GOLDEN / "drafters" / "speculators_dspark_legacy", "--target", TINY
    )
    for fact in (
        "dspark",
        "Markov of rank 16, with confidence",
        "first row 1",
        "1, 3, 4",
        "drafts 160",
        "BF16",
        "sound, and fits",
    ):
        assert fact in drafter
    target = paceline("inspect", TARGETS / "qwen35-q4km")
    for fact in ("qwen3_5", "3 x gated DeltaNet", "Q6_K", "end tokens 304, 306"):
        assert fact in target
    broken = edited(DSPARK, tmp_path, tensors={"norm.weight": torch.full([64], torch.nan)})
    assert "norm.weight holds NaN" in paceline("inspect", broken)


def test_inspect_stepwise_drafters(paceline, tmp_path):
    eagle, qwen = STEPWISE / "eagle3_specforge", TARGETS / "qwen35moe" / "hf"
    described = paceline("inspect", eagle, "--target", TINY)
    for fact in ("eagle3", "2, 4, 5 (", "drafts 96", "a norm for each tap", "sound, and fits"):
        assert fact in described
    assert "0, 1, 6 (" in paceline("inspect", eagle, "--drafter-taps", "0,1,6")
    assert "2, L/2 and L-3" in paceline("inspect", STEPWISE / "eagle3_yuhuili")
    assert "for --drafter mtp" in paceline("inspect", qwen)
    assert "2 of 4 experts" in paceline("inspect", "mtp", "--target", qwen)
    assert "name that with --target" in paceline("inspect", "mtp")
    assert "Lineage:      small model" in paceline("inspect", TINY, "--target", TINY)
    assert "only block drafters are converted" in paceline("convert", eagle, tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "/no/such/model", "--prompt", "a"], "not an existing file or folder"),
        (["serve", "/no/such/model", "--address", "127.0.0.1:1"], "not an existing file or folder"),
        (["generate", f"{TINY}/config.json", "--prompt", "a"], "nor a Hugging Face folder"),
        (["generate", TINY, "--drafter", "mtp", "--prompt", "a"], "has no MTP head"),
        (["generate", "~nobody-here/" + "x" * 300, "--prompt", "a"], "not an existing file"),
        (["generate", f"{TARGETS}/qwen3:Q4_K_M", "--prompt", "a"], "no GGUF files for Q4_K_M"),
        (["generate", DSPARK, "--prompt", "a"], "is a drafter, not a target"),
        (["generate", TINY, "--drafter-window", 9, "--prompt", "a"], "no draft model for"),
        (["inspect", DSPARK, "--target", TARGETS / "qwen3/hf"], "272 tokens and the target's 320"),
        (["inspect", STALE], "is 248070, outside the vocabulary of 272"),
        (["convert", STALE, "a.gguf"], "--drafter-mask-token-id"),
        (["convert", TINY, "a.gguf"], "is not a drafter"),
        (["convert", DSPARK, "a.bin"], "must end in .gguf"),
        (["generate", TINY, "--max-model-len", 2, "--prompt-ids", "1,2"], "leaves no room"),
        (["serve", TINY, "--host", "127.0.0..1"], "not a host name"),
        (["generate", TINY], "exactly one of"),
        (["generate", TINY, "--prompt-ids", "1,,2"], "whole numbers"),
        (["generate", TINY, "--prompt-ids", "999"], "token id 999"),
        (["generate", TINY, "--prompt", "caf\udce9"], "not valid Unicode"),
        (["generate", TINY, "--prompt", "a", "--temperature", "nan"], "temperature"),
        (["bench", TINY, "--modes", "tree:x"], "'tree:x'"),
        (["bench", TINY, "--concurrency", "0"], "--concurrency"),
        (["bench", TINY, "--json", "/no/such/runs.json"], "cannot write"),
        (["bench", "--url", "http://127.0.0.1:1", "--dtype", "float32"], "--dtype is the server's"),
        (["train", TINY, "--prompts", "/no/such.jsonl", "--out", "a.gguf"], "cannot read"),
        (["train", TINY, "--minutes", "nan"], "--minutes must be above 0"),
        (["train", TINY, "--prompts", BUILT_IN, "--out", "a.bin"], "must end in .gguf"),
    ],
)
def test_a_mistake_is_one_line(paceline, arguments, cause):
    message = paceline(*arguments)
    assert message.startswith("paceline: ")
    assert cause in message
    assert "\n" not in message


def test_a_busy_port(paceline):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            paceline("serve", TINY, "--port", port)
            == f"paceline: cannot listen on 127.0.0.1:{port}: Address already in use"
        )


def test_a_port_is_taken_while_its_server_is_still_starting(paceline):
    port = free_port()
    with launch._reserve_port("127.0.0.1", port):
        assert "Address already in use" in paceline("serve", TINY, "--port", port)


def test_a_drafter_with_random_weights_gives_the_plain_text_and_a_warning(
    paceline, tmp_path, caplog
):
    folder, generator = (
        shutil.copytree(DSPARK, tmp_path / "random"),
        torch.Generator().manual_seed(0),
    )
    tensors = load_file(f"{DSPARK}/model.safetensors")
    random = {name: torch.randn(each.shape, generator=generator) for name, each in tensors.items()}
    save_file(random, folder / "model.safetensors")
    options = [
        "--dtype",
        "float32",
        "--prompt-ids",
        IDS,
        "--max-tokens",
        64,
        "--speculation",
        "chain",
        "--json",
    ]
    for drafter, warnings in ((DSPARK, 0), (folder, 1)):
        reply = json.loads(paceline("generate", TINY, "--drafter", drafter, *options))
        assert reply["choices"][0]["token_ids"] == GREEDY
        assert caplog.text.count("Acceptance is near zero") == warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param("qwen3/hf", marks=pytest.mark.long), "qwen35moe/model-f32.gguf", "laguna/hf"],
)
def test_two_ranks_give_the_tokens_of_one(paceline, name):
    options = ["--prompt-ids", f"{IDS},{IDS}", "--max-tokens", 48, "--dtype", "float32", "--json"]
    options += ["--speculation", "tree", "--budget", 6, "--temperature", 0.4, "--seed", 3]
    one, two = (
        json.loads(paceline("generate", TARGETS / name, *options, "--tensor-parallel-size", size))
        for size in (1, 2)
    )
    assert (two["choices"], two["speculation"]) == (one["choices"], one["speculation"])
    assert one["speculation"]["drafted"]
