"""Checks a call against the model, and starts it on whatever target it is given."""

import asyncio
import copy
import random
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace

from paceline.errors import ContextFull, UnknownModel
from paceline.frontend.grammar.build import needs_grammar, reply_grammar, unenforced
from paceline.frontend.grammar.prefill import grammar_prefix
from paceline.frontend.prompt.prompter import Prompt, Prompter
from paceline.frontend.reply.account import Account
from paceline.frontend.reply.answer import Answer
from paceline.frontend.reply.completion import Completion
from paceline.frontend.reply.syntax import TAG, Reading
from paceline.frontend.request.chat import Chat
from paceline.frontend.request.options import Options
from paceline.loading.models import Models
from paceline.router.policy import SpeculationOptions
from paceline_workers.checkpoints.hub import locate
from paceline_workers.checkpoints.targets import read_target_config
from paceline_workers.errors import PacelineError
from paceline_workers.requests import Commit, ReasoningLimit, Request, Sampling

Target = Callable[[Request, SpeculationOptions], AsyncGenerator[list[Commit], None]]

MAX_COMPLETIONS = 256
_GOLDEN_STEP = 0x9E3779B97F4A7C15  # Keeps one call's choices far from any other seed in use.


class Frontend:
    """Every refusal but that of a grammar happens here, before a target hears of the call."""

    def __init__(
        self, models: Models, target: Target, on_end: Callable[[Account], object] = lambda _: None
    ) -> None:
        config = read_target_config(locate(models.target, weights=False))
        self.models, self.prompter = models, Prompter(config, models)
        self.tokenizer = self.prompter.tokenizer
        self._target, self._on_end = target, on_end
        self._random: random.Random = random.SystemRandom()

    def seeded(self, seed: int) -> "Frontend":
        """For one call, which can then be repeated exactly even if it names no seed."""
        own = copy.copy(self)
        own._random = random.Random(seed)
        return own

    def set_length(self, max_model_len: int) -> None:
        """Targets may hold a shorter context than the model allows."""
        self.models = replace(self.models, max_model_len=max_model_len)
        self.prompter.limit = max_model_len

    def check_model(self, name: str | None) -> None:
        if name not in (None, *self.models.names):
            names = " or ".join(map(repr, self.models.names))
            raise UnknownModel(f"this server has the model {names}, not {name!r}")

    async def chat(
        self, chat: Chat, options: Options, default_max_tokens: int | None = None
    ) -> Answer:
        self.check_model(options.model)
        prompt = await asyncio.to_thread(self.prompter.chat, chat)
        return await self._answer([prompt], options, default_max_tokens, chat)

    async def complete(
        self,
        prompts: Sequence[str | Sequence[int]],
        options: Options,
        default_max_tokens: int | None = None,
        add_special_tokens: bool = True,
    ) -> Answer:
        self.check_model(options.model)
        if len(prompts) * options.n > MAX_COMPLETIONS:
            raise PacelineError(f"prompts times n is over the limit of {MAX_COMPLETIONS}")
        made = await asyncio.to_thread(
            lambda: [self.prompter.raw(each, add_special_tokens) for each in prompts]
        )
        return await self._answer(made, options, default_max_tokens, None)

    async def _answer(
        self,
        prompts: Sequence[Prompt],
        options: Options,
        default_max_tokens: int | None,
        chat: Chat | None,
    ) -> Answer:
        reading, speculation = prompts[0].reading, self._speculation(options)
        limits = [
            self._max_tokens(len(each.tokens), options, default_max_tokens) for each in prompts
        ]
        shared = await self._shared(options, reading, chat, max(limits))
        loose: set[str] = set()
        if shared.grammar:
            loose = await asyncio.to_thread(unenforced, options.structured_outputs, reading)
        completions: list[Completion] = []
        for prompt, limit in zip(prompts, limits, strict=True):
            for choice in range(options.n):
                index = len(completions)
                request = replace(
                    shared,
                    id=f"{shared.id}-{index}" if index else shared.id,
                    group=shared.id,
                    prompt=prompt.tokens,
                    marks=prompt.marks,
                    max_tokens=limit,
                    sampling=replace(shared.sampling, seed=self._seed(options, choice)),
                )
                commits = self._target(request, speculation)
                completions.append(
                    Completion(
                        index, request, commits, self.tokenizer, options, reading, self._on_end
                    )
                )
        model = shared.adapter or self.models.name
        return Answer(shared.id, model, options, self.tokenizer, completions, loose)

    async def _shared(
        self, options: Options, reading: Reading, chat: Chat | None, max_tokens: int
    ) -> Request:
        """What all of a call's requests have in common."""
        for name in ("logit_bias", "stop_token_ids"):
            self.prompter.check_ids(name, getattr(options, name))
        wanted, grammar = (options.structured_outputs, reading, bool(chat and chat.must_call)), None
        if needs_grammar(*wanted):
            if options.ignore_eos:
                raise PacelineError("ignore_eos cannot be true for a reply that follows a grammar")
            grammar = await reply_grammar(self.tokenizer, *wanted)
        begun: Sequence[int] = ()
        if grammar and chat and chat.continue_final_message:
            begun = await asyncio.to_thread(
                grammar_prefix, self.tokenizer, grammar, options.structured_outputs, chat, reading
            )
        prediction: Sequence[int] = ()
        if options.prediction:
            prediction = await asyncio.to_thread(
                self.prompter.encode, options.prediction, False, "prediction"
            )
            if len(prediction) > (limit := self.models.max_model_len):
                raise PacelineError(
                    f"the prediction has {len(prediction)} tokens, over the limit of {limit}"
                )
            self.prompter.check_ids("prediction", prediction)
        bad_words: Sequence[tuple[int, ...]] = ()
        if options.bad_words:
            bad_words = await asyncio.to_thread(self.tokenizer.spellings, options.bad_words)
            self.prompter.check_ids("bad_words", map(max, bad_words))
        unset = {k: v for k, v in self.models.sampling.items() if k not in options.model_fields_set}
        own = options.model_copy(update=unset)
        ends = frozenset() if options.ignore_eos else self.tokenizer.end_token_ids
        return Request(
            id=uuid.uuid4().hex,
            prompt=(),
            max_tokens=0,
            sampling=Sampling(
                temperature=own.temperature,
                top_k=own.top_k if own.top_k > 0 else None,
                top_p=own.top_p,
                min_p=own.min_p,
                logit_bias=own.logit_bias,
                presence_penalty=own.presence_penalty,
                frequency_penalty=own.frequency_penalty,
                repetition_penalty=own.repetition_penalty,
            ),
            stop_token_ids=ends | frozenset(options.stop_token_ids),
            cache_salt=options.cache_salt,
            priority=options.priority,
            min_tokens=options.min_tokens,
            bad_words=bad_words,
            grammar=grammar,
            grammar_prefix=begun,
            reasoning_limit=self._reasoning_limit(
                chat.thinking_token_budget if chat else None, reading, max_tokens
            ),
            prediction=prediction,
            logprobs=options.logprobs,
            prompt_logprobs=options.echo and options.logprobs is not None,
            adapter=next((name for name in self.models.adapters if name == options.model), ""),
        )

    def _speculation(self, options: Options) -> SpeculationOptions:
        speculation = options.speculation.asked
        if self.models.drafts:
            return speculation
        if options.prediction or speculation.mode not in (None, "off"):
            asked = "a prediction" if options.prediction else f"speculation mode {speculation.mode}"
            raise PacelineError(f"{asked} needs a drafter, and there is none")
        return SpeculationOptions("off")

    def _seed(self, options: Options, choice: int) -> int:
        """The first choice has the seed itself, so it is the same whatever `n` is."""
        if options.seed is None:
            return self._random.getrandbits(63)
        return options.seed + choice * _GOLDEN_STEP

    def _reasoning_limit(
        self, budget: int | None, reading: Reading, max_tokens: int
    ) -> ReasoningLimit | None:
        if budget is None or budget >= max_tokens or reading.reasoning == "no":
            return None
        thinking = reading.thinking
        opener, closer = map(
            self.tokenizer.tag_id, (TAG.findall(thinking.opener)[0], thinking.closer)
        )
        if opener is None or closer is None:
            raise PacelineError(
                f"a thinking budget needs a model with a token for {thinking.closer}"
            )
        if reading.reasoning == "open":
            return ReasoningLimit(budget, None, closer)
        opening = self.tokenizer.encode(thinking.opener, add_special_tokens=False)
        return ReasoningLimit(max(budget, len(opening)), opener, closer)

    def _max_tokens(self, prompt: int, options: Options, default: int | None) -> int:
        limit, asked = self.models.max_model_len, options.max_tokens
        if prompt == 0:
            raise PacelineError("the prompt is empty")
        if prompt >= limit:
            raise ContextFull.of(prompt, limit)
        most = min((default or limit) if asked is None else asked, limit - prompt)
        if options.min_tokens > most:
            raise PacelineError(f"min_tokens is {options.min_tokens}, above max_tokens of {most}")
        return max(most, 1)  # To score a prompt, the engine must run it.
