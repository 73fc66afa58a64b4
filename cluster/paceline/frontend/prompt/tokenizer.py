"""A model's tokenizer and chat template."""

import codecs
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer
from tokenizers.decoders import DecodeStream
from transformers.utils.chat_template_utils import render_jinja_template

from paceline.frontend.prompt.quoting import Quoter, drop_marks
from paceline.loading.vocabulary import read_vocabulary
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.checkpoints.targets.families import FAMILIES
from paceline_workers.errors import PacelineError


class Tokenizer:
    """Uses transformers' template engine, but not its tokenizer classes, which load torch."""

    def __init__(
        self,
        target: TargetConfig,
        template_options: Mapping[str, Any] | None = None,
        template: str | None = None,
    ) -> None:
        self._tokenizer, special, own_template = read_vocabulary(target.source)
        self.template, self._vocab_size = template or own_template, target.vocab_size
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        drop_marks(self._tokenizer)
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

    def spellings(self, words: Iterable[str]) -> list[tuple[int, ...]]:
        """The tokens of each, with a space before it and without."""
        texts = {lead + word.lstrip() for word in words for lead in ("", " ")}
        # `encode` would give both the space that SentencePiece starts a text with.
        return sorted(set(filter(None, map(tuple, map(self.for_grammars.tokenize_str, texts)))))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        reply: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for the assistant's next turn. It holds its own special tokens."""
        if self.template is None:
            raise PacelineError(
                "this model has no chat template; send a plain completion, or give --chat-template"
            )
        try:
            rendered = render_jinja_template(
                [[dict(message) for message in messages]],
                chat_template=self.template,
                add_generation_prompt=reply,
                **(self._variables | dict(variables or {})),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise PacelineError(
                f"the model's chat template refuses these messages: {error}"
            ) from None
        return rendered[0][0]

    def quoter(self, tags: Collection[str]) -> Quoter:
        added = self._tokenizer.get_added_tokens_decoder()
        return Quoter(added, self.end_token_ids, self.template or "", tags)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens))

    @cached_property
    def for_grammars(self) -> LLTokenizer:
        """Making it holds up every thread for a moment, so a server does that as it starts."""
        size = max(self._vocab_size, self._tokenizer.get_vocab_size())
        try:
            return LLTokenizer(self._tokenizer.to_str(), size, sorted(self.end_token_ids) or None)
        except ValueError as error:
            raise PacelineError(
                f"grammars and log-probabilities cannot use this tokenizer: {error}"
            ) from None

    def tag_id(self, text: str) -> int | None:
        """The token for a tag, if grammars tell it from the same text spelt out."""
        token = self._tokenizer.token_to_id(text)
        return token if token is not None and self.for_grammars.is_special_token(token) else None

    def holds_added_token(self, text: str) -> bool:
        added = self._tokenizer.get_added_tokens_decoder().values()
        return any(token.content.strip() and token.content in text for token in added)

    def bytes_of(self, token: int) -> bytes:
        return self.for_grammars.decode_bytes([token])

    def spell(self, token: int) -> str:
        """One token alone, even a special one or a part of a character."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text that each token adds. A character belongs to the token that completes it."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(self.bytes_of(token)) for token in ids]

    def stream(
        self, after: int, tags: Collection[str] = (), skip_special_tokens: bool = True
    ) -> Callable[[int], str | None]:
        """A function from each next token to its text, or to None in the middle of a character.

        `tags` are never skipped, even if they are special.
        """
        stream = self._stream_after(after, skip_special_tokens)
        ids = ((self._tokenizer.token_to_id(tag), tag) for tag in tags if skip_special_tokens)
        kept = {token: tag for token, tag in ids if token is not None and not self.decode([token])}

        def text_of(token: int) -> str | None:
            nonlocal stream
            try:
                return kept.get(token) or stream.step(self._tokenizer, token)
            except Exception:  # The library raises nothing narrower.
                # One bad byte token spoils its whole run, even the text that has been given out.
                stream = self._stream_after(token, skip_special_tokens)
                return "\ufffd" + (stream.step(self._tokenizer, token) or "")

        return text_of

    def _stream_after(self, token: int, skip_special_tokens: bool) -> DecodeStream:
        """Some tokenizers drop the space of a text's first token, so start one token early."""
        stream = DecodeStream(skip_special_tokens=skip_special_tokens)
        if stream.step(self._tokenizer, token) is None:
            return DecodeStream(skip_special_tokens=skip_special_tokens)
        return stream
