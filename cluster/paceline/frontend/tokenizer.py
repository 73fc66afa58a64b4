"""A model's tokenizer and chat template."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream
from transformers.utils.chat_template_utils import render_jinja_template

from paceline.frontend.vocabulary import read_vocabulary
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.checkpoints.targets.architectures import FAMILIES
from paceline_workers.errors import PacelineError


class Tokenizer:
    """Uses transformers' template engine, but not its tokenizer classes, which load torch."""

    def __init__(
        self, target: TargetConfig, template_options: Mapping[str, Any] | None = None
    ) -> None:
        self._tokenizer, special, self._template = read_vocabulary(target.source)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        named = (special.get("eos_token", ""), *FAMILIES[target.architecture].end_tokens)
        ids = map(self._tokenizer.token_to_id, named)
        self.end_token_ids = target.end_token_ids | {each for each in ids if each is not None}
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._variables = {**special, **(template_options or {})}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:  # A command line in another encoding.
            raise PacelineError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        # The batch form lets other threads run meanwhile.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def render_chat(self, messages: Sequence[Mapping[str, str]], reply: bool = True) -> str:
        """The prompt for the assistant's next turn. It holds its own special tokens."""
        if self._template is None:
            raise PacelineError("this model has no chat template; send a plain completion instead")
        try:
            rendered = render_jinja_template(
                [[dict(message) for message in messages]],
                chat_template=self._template,
                add_generation_prompt=reply,
                **self._variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise PacelineError(
                f"the model's chat template refuses these messages: {error}"
            ) from None
        return rendered[0][0]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def spell(self, token: int) -> str:
        """One token alone, even a special one."""
        return str(self._tokenizer.decode([token], skip_special_tokens=False))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text that each token adds. A character belongs to the token that completes it."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._tokenizer, token) or "" for token in ids]

    def stream(self, after: int) -> Callable[[int], str | None]:
        """A function from each next token to its text, or to None in the middle of a character."""
        stream = DecodeStream(skip_special_tokens=True)
        # Some tokenizers drop the space of a text's first token, so start one token early.
        if stream.step(self._tokenizer, after) is None:
            stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token)
