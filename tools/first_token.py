"""The wait for the first token of a long prompt, in Paceline and in llama.cpp, on the CPU.

It needs the llama-cpp-python package. Both engines run in this process and take turns on the same
random token ids: Paceline with its whole engine, and llama.cpp in bare calls to `llama_decode`.
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from llama_cpp import Llama, llama_get_logits_ith

from paceline import LLM, SamplingParams
from tools.tables import print_table

Prefill = Callable[[list[int]], object]


def _prefill(llama: Llama, tokens: list[int]) -> None:
    llama.reset()
    llama.eval(tokens)
    llama_get_logits_ith(llama.ctx, -1)


def milliseconds(engines: Sequence[Prefill], length: int, turns: int) -> list[float]:
    """Each engine's median. Every turn has a new prompt, so none is cached."""
    waits: list[list[float]] = [[] for _ in engines]
    for turn in range(turns):
        tokens = random.Random(f"{length} {turn}").choices(range(1000, 20_000), k=length)
        for prefill, its in zip(engines, waits, strict=True):
            time.sleep(0.1)  # Until the other's threads stop spinning.
            start = time.perf_counter()
            prefill(tokens)
            its.append(1000 * (time.perf_counter() - start))
    return [median(its) for its in waits]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path, help="a GGUF file")
    add("--tokens", type=int, nargs="+", default=[512, 4096, 7000])
    add("--turns", type=int, default=3)
    add("--threads", type=int, default=2)
    options, rows = parser.parse_args(), []
    path, threads, context = str(options.file), options.threads, max(options.tokens) + 16
    llama = partial(Llama, path, n_ctx=context, n_threads_batch=threads, verbose=False)
    with LLM(path, cpu_threads=threads, max_model_len=context) as ours:
        engines: list[Prefill] = [
            lambda tokens: ours.generate(tokens, SamplingParams(max_tokens=1, temperature=0)),
            *(partial(_prefill, llama(flash_attn=flash)) for flash in (True, False)),
        ]
        milliseconds(engines, 256, 1)  # Warms up.
        for length in options.tokens:
            waits = milliseconds(engines, length, options.turns)
            ratio = min(waits[1:]) / waits[0]
            rows.append([str(length), *(f"{wait:.0f}" for wait in waits), f"{ratio:.2f}"])
            print(*rows[-1], flush=True)
    columns = ["Tokens", "Paceline", "llama.cpp, flash attention", "Without", "Ratio to the faster"]
    print_table("First token, ms", columns, rows)


if __name__ == "__main__":
    main()
