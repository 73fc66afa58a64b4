"""GGUF files in Paceline and in llama.cpp, on the CPU: perplexity, memory and decoding speed.

It needs the llama-cpp-python package. Both engines run in this process, on the same token ids.
"""

import argparse
import math
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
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
_PROMPT = [504]  # One token, so that a whole reply's time is decoding.
_STEPS = 32


def perplexities(ours: LLM, theirs: Llama, text: bytes, windows: int) -> list[str]:
    """Of every token but the first, in windows that each start without context."""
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
    return [f"{first:.3f}", f"{second:.3f}", f"{first / second - 1:+.2%}"]


def speeds(ours: LLM, theirs: Llama, turns: int) -> list[str]:
    """Medians of turns. Paceline runs its whole engine, and llama.cpp a bare greedy loop."""

    def ours_decodes() -> None:
        ours.generate(_PROMPT, SamplingParams(max_tokens=_STEPS, temperature=0, ignore_eos=True))

    def theirs_decodes() -> None:
        theirs.reset()
        tokens = _PROMPT
        for _ in range(_STEPS):
            theirs.eval(tokens)
            logits = llama_get_logits_ith(theirs.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (theirs.n_vocab(),)).argmax())]

    rates: Sequence[list[float]] = [], []
    for _ in range(1 + turns):
        for decode, its in zip((ours_decodes, theirs_decodes), rates, strict=True):
            time.sleep(0.1)  # Until the other's threads stop spinning.
            start = time.perf_counter()
            decode()
            its.append(_STEPS / (time.perf_counter() - start))
    first, second = (its[1:] for its in rates)  # The first turn warms up.
    ratios = np.divide(first, second)
    spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
    return [f"{np.median(first):.1f}", f"{np.median(second):.1f}", spread]


def memory(path: Path, threads: int) -> list[str]:
    held = target_bytes(open_target(path), cpu_backend(torch.float16, True, threads))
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
    threads, length = options.threads, 2 * _WINDOW
    for path in options.files:
        theirs = Llama(
            str(path),
            n_ctx=length,
            n_threads=threads,
            n_threads_batch=threads,
            logits_all=bool(options.text),
            verbose=False,
        )
        ours = LLM(str(path), drafter="none", cpu_threads=threads, max_model_len=length)
        with ours, closing(theirs):
            if options.text:
                figures = perplexities(ours, theirs, options.text.read_bytes(), options.windows)
            else:
                figures = speeds(ours, theirs, options.turns)
        rows.append([path.stem, *memory(path, threads), *figures])
        print(*rows[-1], flush=True)
    title, last = ("Perplexity", "Difference") if options.text else ("Tokens/s", "Ratio")
    print_table(title, ["File", "MB", "In memory, in files", "Paceline", "llama.cpp", last], rows)


if __name__ == "__main__":
    main()
