"""Compiles the grammars on stdin, and prints which are sound. See `precheck.py`."""

import json
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 2**20  # Less than the threads have that will do the real work.


def _is_sound(part: object) -> bool:
    grammar = json.dumps({"grammars": [part]})
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(
        target=lambda: print([int(_is_sound(p)) for p in json.load(sys.stdin)])
    ).start()
