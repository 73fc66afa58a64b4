"""From a chat or a text to the tokens of a prompt."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from paceline.errors import ContextFull
from paceline.frontend.prompt.rendering import template_inputs
from paceline.frontend.prompt.template import Template
from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.frontend.reply.syntax import HERMES, THINKINGS, Reading
from paceline.frontend.request.chat import Chat
from paceline.frontend.request.fields import Json
from paceline.loading.models import Models
from paceline_workers.checkpoints.stack import Attention
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.errors import PacelineError


class Prompt(NamedTuple):
    tokens: Sequence[int]
    marks: Sequence[int] = ()
    reading: Reading = Reading("no", {})


class Prompter:
    def __init__(self, config: TargetConfig, models: Models) -> None:
        self.tokenizer = Tokenizer(config, models.template_options, models.chat_template)
        self._template = template = Template(
            self.tokenizer.template or "", self.tokenizer.render_chat
        )
        self._quote = None if models.parse_special_tokens else self.tokenizer.quoter(template.tags)
        self.limit, self._vocab_size = models.max_model_len, config.vocab_size
        self._needs_marks = any(
            not isinstance(each.mixer, Attention) or each.mixer.sliding_window
            for each in config.stack.layers
        )

    def raw(self, source: str | Sequence[int], add_special_tokens: bool = True) -> Prompt:
        tokens = self.encode(source, add_special_tokens) if isinstance(source, str) else source
        self.check_ids("prompt", tokens)
        return Prompt(tokens)

    def chat(self, chat: Chat) -> Prompt:
        template = self._template
        messages, variables = template_inputs(self._quote(chat) if self._quote else chat, template)
        continued = chat.continue_final_message
        text = self.tokenizer.render_chat(
            messages, chat.add_generation_prompt, variables | {"continue_final_message": continued}
        )
        tokens = self.raw(text, add_special_tokens=False).tokens
        reading = Reading(
            template.reasoning_after(text, (continued and messages[-1]["content"]) or ""),
            {function.name: function for function in chat.callable},
            template.calls or HERMES,
            template.thinking or THINKINGS[-1],
            chat.one_call,
        )
        return Prompt(tokens, self._marks(messages, variables, tokens), reading)

    def encode(self, text: str, add_special_tokens: bool = True, name: str = "prompt") -> list[int]:
        if len(text) > self.limit * self.tokenizer.longest_token:  # Not worth the time.
            if name == "prompt":
                raise ContextFull.of(len(text), self.limit, "characters")
            raise PacelineError(
                f"the {name} has {len(text)} characters, "
                f"too many for a context of {self.limit} tokens"
            )
        return self.tokenizer.encode(text, add_special_tokens)

    def check_ids(self, name: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self._vocab_size:
                raise PacelineError(
                    f"{name}: token id {token} is outside the vocabulary of {self._vocab_size}"
                )

    def _marks(self, messages: list[Json], variables: Json, prompt: Sequence[int]) -> list[int]:
        """Where others will part from this prompt: after the system message, and before the reply.

        Templates rewrite past replies, so a prompt's very end is seldom in the next turn's.
        """
        if not self._needs_marks:
            return []
        chats = [messages]
        if messages[0]["role"] == "system":
            chats.append([messages[0], {"role": "user", "content": ""}])
        others = (
            self.encode(self.tokenizer.render_chat(c, False, variables), False) for c in chats
        )
        return [sum(takewhile(bool, map(eq, prompt, other))) for other in others]
