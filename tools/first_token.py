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
    # Without flash attention, llama.cpp is slower at every one of these lengths.
    llama = Llama(path, n_ctx=context, n_threads_batch=threads, flash_attn=True, verbose=False)
    ours = partial(LLM, path, cpu_threads=threads, max_model_len=context)
    one_token = SamplingParams(max_tokens=1, temperature=0)
    with ours() as usual, ours(activation_dtype="int8") as narrow:
        engines: list[Prefill] = [
            partial(_prefill, llama),
            *(partial(each.generate, sampling_params=one_token) for each in (usual, narrow)),
        ]
        milliseconds(engines, 256, 1)  # Warms up.
        for length in options.tokens:
            theirs, *waits = milliseconds(engines, length, options.turns)
            rows.append(
                [length, f"{theirs:.0f}", *(f"{ms:.0f} ({theirs / ms:.2f})" for ms in waits)]
            )
    columns = ["Tokens", "llama.cpp", "Paceline (ratio)", "With 8-bit activations"]
    print_table("First token, ms", columns, rows)


if __name__ == "__main__":
    main()
