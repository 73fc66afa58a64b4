"""A model's tokenizer and chat template."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream
from transformers.utils.chat_template_utils import render_jinja_template

from paceline_workers.checkpoints.hub import read_json
from paceline_workers.errors import PacelineError


class Tokenizer:
    """Uses transformers' template engine, but not its tokenizer classes, which load torch."""

    def __init__(self, folder: Path, template_options: Mapping[str, Any] | None = None) -> None:
        path = folder / "tokenizer.json"
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise PacelineError(f"cannot read {path}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = read_json(folder / "tokenizer_config.json", required=False)
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "unk_token", "pad_token")
            if (token := config.get(name))
        }
        end = self._tokenizer.token_to_id(special["eos_token"]) if "eos_token" in special else None
        self.end_token_ids = frozenset([] if end is None else [end])
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._template = _chat_template(folder, config)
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

    def render_chat(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The prompt for the assistant's next turn. It holds its own special tokens."""
        if self._template is None:
            raise PacelineError("this model has no chat template; send a plain completion instead")
        try:
            rendered = render_jinja_template(
                [[dict(message) for message in messages]],
                chat_template=self._template,
                add_generation_prompt=True,
                **self._variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise PacelineError(
                f"the model's chat template refuses these messages: {error}"
            ) from None
        return rendered[0][0]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def stream(self, after: int) -> Callable[[int], str | None]:
        """A function from each next token to its text, or to None in the middle of a character."""
        stream = DecodeStream(skip_special_tokens=True)
        # Some tokenizers drop the space of a text's first token, so start one token early.
        if stream.step(self._tokenizer, after) is None:
            stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token)


def _chat_template(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8-sig")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template if isinstance(template, str) else None
