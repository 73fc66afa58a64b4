"""Checks a request against the model, and starts it on whatever target it is given."""

import secrets
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from itertools import takewhile
from operator import eq

from paceline.errors import UnknownModel
from paceline.frontend.account import Account
from paceline.frontend.completion import Completion
from paceline.frontend.options import Options
from paceline.frontend.tokenizer import Tokenizer
from paceline.models import Models
from paceline.router.policy import Wish
from paceline_workers.checkpoints.hub import locate
from paceline_workers.checkpoints.stack import Attention
from paceline_workers.checkpoints.targets import read_target_config
from paceline_workers.errors import PacelineError
from paceline_workers.requests import Commit, Request, Sampling

Target = Callable[[Request, Wish], AsyncGenerator[list[Commit], None]]


class Frontend:
    def __init__(
        self, models: Models, target: Target, on_end: Callable[[Account], object] = lambda _: None
    ) -> None:
        config = read_target_config(locate(models.target, weights=False))
        self.models = models
        self.tokenizer = Tokenizer(config, models.template_options)
        self._target, self._on_end = target, on_end
        self._needs_marks = any(
            not isinstance(each.mixer, Attention) or each.mixer.sliding_window
            for each in config.stack.layers
        )
        self._vocab_size = config.vocab_size

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.models.name):
            raise UnknownModel(f"this server has the model {self.models.name!r}, not {name!r}")

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        return self.text_prompt(self.tokenizer.render_chat(messages), add_special_tokens=False)

    def chat_marks(self, messages: Sequence[Mapping[str, str]], prompt: Sequence[int]) -> list[int]:
        """Where others will part from this prompt: after the system message, and before the reply.

        Templates rewrite past replies, so a prompt's very end is seldom in the next turn's.
        """
        if not self._needs_marks:
            return []
        chats = [messages]
        if messages[0]["role"] == "system":
            chats.append([messages[0], {"role": "user", "content": ""}])
        others = (
            self.text_prompt(self.tokenizer.render_chat(chat, reply=False), False) for chat in chats
        )
        return [sum(takewhile(bool, map(eq, prompt, other))) for other in others]

    def text_prompt(self, text: str, add_special_tokens: bool = True) -> list[int]:
        limit = self.models.max_model_len
        if len(text) > limit * self.tokenizer.longest_token:  # Not worth the time to tokenise.
            raise PacelineError(
                f"the prompt has {len(text)} characters, too many for a context of {limit} tokens"
            )
        return self.tokenizer.encode(text, add_special_tokens)

    def start(
        self,
        prompt: Sequence[int],
        options: Options,
        default_max_tokens: int | None = None,
        marks: Sequence[int] = (),
    ) -> Completion:
        """Every refusal happens here, before the target hears of the request."""
        self.check_model(options.model)
        self.check_ids("prompt", prompt)
        self.check_ids("logit_bias", list(options.logit_bias))
        wish = options.speculation.wish
        if not self.models.drafts:
            if wish.mode not in (None, "off"):
                raise PacelineError(
                    f"speculation mode {wish.mode} needs a drafter, and there is none"
                )
            wish = Wish("off")
        sampling = Sampling(
            temperature=options.temperature,
            top_k=options.top_k if options.top_k > 0 else None,
            top_p=options.top_p,
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            logit_bias=options.logit_bias,
        )
        request = Request(
            id=uuid.uuid4().hex,
            prompt=prompt,
            max_tokens=self._max_tokens(len(prompt), options.max_tokens, default_max_tokens),
            sampling=sampling,
            stop_token_ids=frozenset() if options.ignore_eos else self.tokenizer.end_token_ids,
            cache_salt=options.cache_salt,
            marks=marks,
        )
        return Completion(
            request, self._target(request, wish), self.tokenizer, options.stop, self._on_end
        )

    def _max_tokens(self, prompt: int, asked: int | None, default: int | None) -> int:
        limit = self.models.max_model_len
        if prompt == 0:
            raise PacelineError("the prompt is empty")
        if prompt >= limit:
            raise PacelineError(
                f"the prompt has {prompt} tokens, which leaves no room in a context of {limit}"
            )
        if asked is not None and prompt + asked > limit:
            raise PacelineError(
                f"the prompt's {prompt} tokens and max_tokens of {asked} exceed the context limit "
                f"of {limit}; ask for at most {limit - prompt}, or leave max_tokens out"
            )
        return asked or min(default or limit, limit - prompt)

    def check_ids(self, name: str, ids: Sequence[int]) -> None:
        for token in ids:
            if not 0 <= token < self._vocab_size:
                raise PacelineError(
                    f"{name}: token id {token} is outside the vocabulary of {self._vocab_size}"
                )
