"""What `LLM` returns, under vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paceline.frontend.reply.syntax import Call
from paceline_workers.requests import Logprobs

if TYPE_CHECKING:
    from paceline.frontend.reply.answer import Answer
    from paceline.frontend.reply.completion import Delta


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None
    """Known only among the likeliest that were asked for."""
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: str | int | None
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    reasoning: str
    tool_calls: list[Call]


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    speculation: dict[str, Any]


def request_output(
    source: object,
    top: int | None,
    prompt_top: int | None,
    answer: "Answer",
    choices: Sequence["Delta"],
) -> RequestOutput:
    def tables(
        tokens: Sequence[int], scores: Sequence[Logprobs], top: int
    ) -> list[dict[int, Logprob]]:
        spell = answer.tokenizer.spell
        return [
            {token: Logprob(each.chosen, None, spell(token))}
            | {
                t: Logprob(value, rank, spell(t))
                for rank, (t, value) in enumerate(each.top[:top], 1)
            }
            for token, each in zip(tokens, scores, strict=True)
        ]

    prompt = list(answer.completions[0].request.prompt)
    outputs = [
        CompletionOutput(
            each.index,
            each.text + "".join(c.name + c.arguments for c in each.calls if not c.whole),
            *(each.token_ids, each.finish_reason, each.stop_reason),
            cumulative_logprob=None if top is None else sum(one.chosen for one in each.logprobs),
            logprobs=None if top is None else tables(each.token_ids, each.logprobs, top),
            reasoning=each.reasoning,
            tool_calls=[call for call in each.calls if call.whole],
        )
        for each in choices
    ]
    scored = None
    if prompt_top is not None:
        scored = [None, *tables(prompt[1:], choices[0].prompt_logprobs, prompt_top)]
    text = source if isinstance(source, str) else None
    return RequestOutput(
        answer.id, text, prompt, scored, outputs, answer.cached_tokens, answer.speculation
    )
