"""Quantised folders from tests/data/quantized/make.py, on the CPU: perplexity and memory.

Each folder holds the scores that its maker's reader gave to some tokens.
"""

import argparse
import math
import statistics
from pathlib import Path

import torch
from safetensors.torch import load_file

from paceline import LLM, SamplingParams
from paceline.loading.sizing import target_bytes
from paceline_kernels.select import cpu_backend
from paceline_workers.checkpoints.targets import open_target
from tools.tables import print_table


def perplexities(folder: Path, threads: int) -> list[str]:
    expected, scores = load_file(folder / "expected.safetensors"), []
    with LLM(str(folder), drafter="none", cpu_threads=threads, max_model_len=1024) as model:
        for window in expected["input_ids"].tolist():
            (output,) = model.generate(window, SamplingParams(max_tokens=1, prompt_logprobs=0))
            scored = zip(window, output.prompt_logprobs or (), strict=True)
            scores += [each[token].logprob for token, each in scored if each]
    ours, theirs = math.exp(-statistics.fmean(scores)), math.exp(-expected["log_probs"].mean())
    return [f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"]


def memory(folder: Path) -> list[str]:
    size = (folder / "model.safetensors").stat().st_size
    held = (
        target_bytes(open_target(str(folder)), cpu_backend(torch.float16, quantized, 1))
        for quantized in (True, False)
    )
    return [f"{size / 1e6:.0f}", *(f"{each / size:.2f}" for each in held)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    options, rows = parser.parse_args(), []
    for folder in options.folders:
        rows.append([folder.name, *memory(folder), *perplexities(folder, options.threads)])
        print(*rows[-1], flush=True)
    sizes = ["MB", "In memory, in files", "With a 16-bit head"]
    print_table("Perplexity", ["Folder", *sizes, "Paceline", "Its maker", "Difference"], rows)


if __name__ == "__main__":
    main()
