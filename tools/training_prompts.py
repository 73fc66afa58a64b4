"""The packaged drafter's prompts: those of a file, and more of the kinds that it is short of.

python -m tools.training_prompts train.jsonl > prompts.jsonl
"""

import ast
import json
import random
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from paceline.commands.support.prompt_writer import write_prompts
from paceline.commands.support.prompts import read_prompts
from paceline.config import Settings
from paceline.frontend.preflight import resolve_models
from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.loading.engines import load_target
from paceline_workers.checkpoints.targets import open_target

_GIVEN, _FUNCTIONS, _WRITTEN = 3000, 600, 800
_MATHS = (
    *("Find the", "Find all", "Let $", "If $", "Compute $", "Simplify $", "Evaluate $"),
    *("What is the value of $", "Solve for $x$: $", "In triangle $ABC$,", "The polynomial $"),
    *("How many positive integers", "What is the probability that", "A circle", "The graph of $"),
)
_CODE = (
    *("Write a Python function that", "Write a Python function to", "Given a list of"),
    *("Given a string", "Implement a function", "Finish this function:\n```python\ndef"),
)
_GENERAL = (
    *("Write a", "Write an email", "Compose a", "Imagine that", "Act as a", "Explain how", "Why"),
    *("What are the", "How do I", "Compare", "Describe", "Suggest", "Can you", "I need"),
)
_REQUESTS = ("Finish this function:", "Implement this in Python.", "Write the body of this code.")
_STEPS = "\nPlease reason step by step, and put your final answer within \\boxed{}."


def _functions() -> Iterator[str]:
    """Signatures and docstrings from Python's standard library."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and 60 < len(ast.get_docstring(node) or "") < 600:
                node.body, node.decorator_list = node.body[:1], []
                yield ast.unparse(node)


def main(given: Path) -> None:
    settings, chance = Settings(drafter="none", max_num_seqs=64), random.Random(0)
    models = resolve_models(settings)
    tokenizer = Tokenizer(open_target(models.target).config, {}, None)
    engine = load_target(settings, models)
    prompts = [each.prompt for each in read_prompts(given, _GIVEN)]
    prompts += [
        f"{chance.choice(_REQUESTS)}\n```python\n{code}\n```"
        for code in chance.sample(list(_functions()), _FUNCTIONS)
    ]
    for first_words, ending in ((_MATHS, _STEPS), (_CODE, ""), (_GENERAL, "")):
        written = write_prompts(engine, tokenizer, range(_WRITTEN), first_words)
        prompts += [text + ending for text in dict.fromkeys(written)]
    chance.shuffle(prompts)
    for prompt in prompts:
        print(json.dumps({"prompt": prompt}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
