"""Tokens a round on agents' requests, which are similar but never the same.

    python -m tools.agent_traffic lookup lookup+replies

Each drafter starts with nothing, and gets the same requests one after another.
"""

import argparse
import random
from string import Formatter

from paceline import LLM, SamplingParams
from tools.tables import print_table

_CHOICES = {
    "noun": "invoice order ticket shipment account session device review coupon booking payment "
    "message playlist warehouse sensor contract",
    "field": "status owner priority amount region created_at email category score version",
    "verb": "load validate merge archive export rename count delete sort filter",
    "service": "billing search checkout gateway scheduler storage mailer auth catalog metrics",
    "person": "Amara Bruno Chen Dalia Emil Farah Goran Hana Ivo Jun Kofi Lena",
    "error": "KeyError TypeError ValueError TimeoutError AttributeError IndexError OSError",
    "city": "Lisbon Osaka Nairobi Denver Oslo Lima Perth Quebec Hanoi Turin",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday",
}
# A system prompt and a request. The constants of `+replies` were fitted to the first set alone.
TEMPLATES = {
    "fitting": [
        ("You review code.", "Review this line: `{noun}.{field} = {verb}({noun}s[{number}])`"),
        ("You write shell scripts.", "Write a script to {verb} {service} logs over {number} MB."),
        ("You write API documentation.", "Document POST /{noun}s/{verb}, which takes {field}."),
        ("You plan trips.", "Plan {person}'s {day} in {city} on a budget of {number} euros."),
        ("You write JavaScript.", "Write a function to {verb} {noun}s by their {field}."),
        ("You write release notes.", "In {service} 2.{number}, users can {verb} each {noun}."),
    ],
    "held-out": [
        ("You are a database agent.", "Write SQL to {verb} the last {number} {noun}s by {field}."),
        ("You are a testing agent.", "Write a pytest test for `{verb}_{noun}({field})`."),
        ("You are on call.", "{service} raised {error} {number} times on {day}. What do we check?"),
        ("You are a support agent.", "Write to {person} in {city}, whose {noun} {number} is late."),
        ("You reply in JSON.", "Make a task for {person} to {verb} {noun} {number} in {service}."),
        ("You are a coding agent.", "`{verb}_{noun}` fails with {error} on line {number}. Fix it."),
    ],
}


def conversations(templates: str, count: int, seed: int) -> list[list[dict[str, str]]]:
    chance, made = random.Random(seed), dict[str, str]()
    words = {name: choices.split() for name, choices in _CHOICES.items()}
    words["number"] = list(map(str, range(2, 1000)))
    while len(made) < count:
        system, request = chance.choice(TEMPLATES[templates])
        names = [name for _, name, _, _ in Formatter().parse(request) if name]
        made[request.format_map({name: chance.choice(words[name]) for name in names})] = system
    return [
        [{"role": "system", "content": system}, {"role": "user", "content": request}]
        for request, system in made.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--templates", choices=TEMPLATES, default="held-out")
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--budget", type=int, default=7)
    args = parser.parse_args()

    chats = conversations(args.templates, args.requests, args.seed)
    options = {"max_tokens": 96, "temperature": args.temperature}
    speculation = {"mode": "tree", "budget": args.budget}
    rows = []
    for drafter in args.drafters:
        with LLM(args.model, drafter=drafter) as llm:
            answers = [
                llm.chat(chat, SamplingParams(**options, seed=seed, speculation=speculation))[0]
                for seed, chat in enumerate(chats)
            ]
        replies = [tuple(answer.outputs[0].token_ids) for answer in answers]
        rounds = sum(answer.speculation["rounds"] for answer in answers)
        tokens = sum(len(reply) - 1 for reply in replies)
        rows.append([drafter, len(set(replies)), tokens, f"{tokens / rounds:.2f}"])
    header = ["Drafter", "Different replies", "Tokens", "Tokens a round"]
    print_table(f"{len(chats)} requests, in trees of {args.budget}", header, rows)


if __name__ == "__main__":
    main()
