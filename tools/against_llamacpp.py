"""GGUF files in Paceline and in llama.cpp, on the CPU: perplexity, memory and decoding speed.

It needs the llama-cpp-python package. Both engines get the same token ids.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from llama_cpp import Llama, llama_get_logits_ith

from paceline import LLM, SamplingParams
from paceline.loading.sizing import target_bytes
from paceline_kernels.select import cpu_backend
from paceline_workers.checkpoints.targets import open_target
from tools.perplexity import scores
from tools.tables import print_table

_WINDOW = 512
_CONTEXT = 2 * _WINDOW
_PROMPT = [504]  # One token, so that a whole reply's time is decoding.
_STEPS = 32


@lru_cache(maxsize=1)
def open_llama(path: Path, threads: int, logits_all: bool = False) -> Llama:
    return Llama(
        str(path),
        n_ctx=_CONTEXT,
        n_threads=threads,
        n_threads_batch=threads,
        logits_all=logits_all,
        verbose=False,
    )


def perplexities(ours: LLM, theirs: Llama, text: bytes, windows: int) -> list[str]:
    """Of every token but the first, in windows that each start without context.

    The difference comes with its standard error over tokens.
    """
    tokens = theirs.tokenize(text, add_bos=False)
    if len(tokens) < windows * _WINDOW:
        raise SystemExit(f"the text has {len(tokens)} tokens, and not {windows * _WINDOW}")
    our_scores: list[float] = []
    their_scores: list[float] = []
    for start in range(0, windows * _WINDOW, _WINDOW):
        window = tokens[start : start + _WINDOW]
        our_scores += scores(ours, window)
        theirs.reset()
        theirs.eval(window)
        log_probs = torch.from_numpy(theirs.scores[: _WINDOW - 1]).log_softmax(1)
        their_scores += log_probs[range(_WINDOW - 1), window[1:]].tolist()
    first, second = (math.exp(-statistics.fmean(each)) for each in (our_scores, their_scores))
    error = np.subtract(our_scores, their_scores).std() / math.sqrt(len(our_scores))
    return [f"{first:.3f}", f"{second:.3f}", f"{first / second - 1:+.2%} ± {error:.2%}"]


def our_speed(ours: LLM) -> float:
    """Through the whole engine."""
    start = time.perf_counter()
    ours.generate(_PROMPT, SamplingParams(max_tokens=_STEPS, temperature=0, ignore_eos=True))
    return _STEPS / (time.perf_counter() - start)


def their_speed(path: Path, threads: int) -> float:
    """In a bare greedy loop."""
    theirs, tokens = open_llama(path, threads), _PROMPT
    theirs.reset()
    start = time.perf_counter()
    for _ in range(_STEPS):
        theirs.eval(tokens)
        logits = llama_get_logits_ith(theirs.ctx, -1)
        tokens = [int(np.ctypeslib.as_array(logits, (theirs.n_vocab(),)).argmax())]
    return _STEPS / (time.perf_counter() - start)


def speeds(ours: Callable[[], float], theirs: Callable[[], float], turns: int) -> list[str]:
    """Medians of turns, after one that warms up."""
    rates = []
    for speed in (ours, theirs) * (1 + turns):
        time.sleep(0.1)  # Until the other's threads stop spinning.
        rates.append(speed())
    first, second = rates[2::2], rates[3::2]
    ratios = np.divide(first, second)
    spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
    return [f"{np.median(first):.1f}", f"{np.median(second):.1f}", spread]


def memory(path: Path, threads: int) -> list[str]:
    held = target_bytes(open_target(str(path)), cpu_backend(torch.float16, True, threads))
    return [f"{path.stat().st_size / 1e6:.0f}", f"{held / path.stat().st_size:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path)
    add("--text", type=Path, help="measure perplexity on it, in place of speed")
    add("--windows", type=int, default=4, help=f"of {_WINDOW} tokens of the text")
    add("--turns", type=int, default=7, help=f"of {_STEPS} tokens for each engine")
    add("--threads", type=int, default=2)
    options, rows = parser.parse_args(), []
    threads = options.threads
    # llama.cpp is timed in a process of its own, where it does not share OpenMP with torch.
    apart = ProcessPoolExecutor(1, get_context("spawn"))

    def timed_apart(path: Path) -> float:
        return apart.submit(their_speed, path, threads).result()

    for path in options.files:
        with LLM(str(path), drafter="none", cpu_threads=threads, max_model_len=_CONTEXT) as ours:
            if options.text:
                theirs = open_llama(path, threads, logits_all=True)
                figures = perplexities(ours, theirs, options.text.read_bytes(), options.windows)
            else:
                engines = partial(our_speed, ours), partial(timed_apart, path)
                figures = speeds(*engines, options.turns)
        rows.append([path.stem, *memory(path, threads), *figures])
        print(*rows[-1], flush=True)
    title, last = ("Perplexity", "Difference") if options.text else ("Tokens/s", "Ratio")
    print_table(title, ["File", "MB", "In memory, in files", "Paceline", "llama.cpp", last], rows)


if __name__ == "__main__":
    main()
