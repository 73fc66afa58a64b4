"""A model's perplexity on a text, with each type of KV cache."""

import argparse
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from paceline import LLM, SamplingParams
from paceline.config import KVCacheDType
from paceline.loading.models import CPU_MODEL


def scores(llm: LLM, window: Sequence[int]) -> list[float]:
    """The log-probability of every token but the first."""
    (output,) = llm.generate(list(window), SamplingParams(max_tokens=1, prompt_logprobs=0))
    scored = zip(window, output.prompt_logprobs or (), strict=True)
    return [each[token].logprob for token, each in scored if each]


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path)
    add("--model", default=CPU_MODEL, help="a hub id or a folder")
    add("--window", type=int, default=1024, help="tokens, which start without context")
    add("--windows", type=int, default=4)
    options, found = parser.parse_args(), []
    size, total = options.window, options.window * options.windows
    tokens = AutoTokenizer.from_pretrained(options.model).encode(options.text.read_text())
    if len(tokens) < total:
        parser.error(f"the text has {len(tokens)} tokens, and not {total}")
    for dtype in get_args(KVCacheDType):
        with LLM(options.model, drafter="none", kv_cache_dtype=dtype) as llm:
            each = [x for at in range(0, total, size) for x in scores(llm, tokens[at : at + size])]
        found.append(math.exp(-statistics.fmean(each)))
        print(f"{dtype:5} {found[-1]:.3f} {found[-1] / found[0] - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
