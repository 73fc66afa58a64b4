"""The rounds that both oracles are asked about."""

import torch
from safetensors.torch import save_file

DEPTH = 3
PROMPT_LENGTH = 30  # So that the rounds cross the end of a page.
ACCEPTED = (0, 2, 3)
FORK = 32  # The first position of a page, on which the page before it depends.


def record(oracle, token_ids, path):
    """`oracle(text, drafts)` gives the logits after the text and after each of the drafts.

    Each of `token_ids` is the target's id for a column of the logits. A round is saved as its text,
    the logits along its greedy chain, and those after the second best guess at depth 1.
    """
    generator, saved = torch.Generator().manual_seed(0), {}

    def other_than(token):
        return (token + int(torch.randint(1, 256, (), generator=generator))) % 256

    def round_(name, text):
        drafts = []
        for _ in range(DEPTH):
            logits = oracle(text, drafts)
            drafts.append(int(token_ids[logits[-1].argmax()]))
        second = int(token_ids[logits[0].topk(2).indices[1]])
        saved[f"{name}.text"], saved[f"{name}.drafts"] = torch.tensor(text), torch.tensor(drafts)
        saved[f"{name}.logits"], saved[f"{name}.branch"] = logits, oracle(text, [second])[1]
        return drafts

    text = torch.randint(256, (PROMPT_LENGTH,), generator=generator).tolist()
    drafts = round_("prompt", text)
    for count in ACCEPTED:
        text = [*text, *drafts[:count], other_than(drafts[count % DEPTH])]
        drafts = round_(f"accepted{count}", text)
    round_("fork", [*text[:FORK], other_than(text[FORK]), *text[FORK + 1 :]])
    path.parent.mkdir(exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in saved.items()}, path)
