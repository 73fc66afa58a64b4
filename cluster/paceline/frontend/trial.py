"""Compiles the grammars on stdin. Run as a script, so that one that overflows the stack ends only
this process. Its own stack is smaller than that of the threads that will do the real work."""

import json
import os
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 2**20


def _compile_all() -> None:
    for grammar in json.load(sys.stdin):
        LLMatcher.validate_grammar(grammar)
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    os._exit(0)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_compile_all)).start()
    thread.join()
    sys.exit(1)
