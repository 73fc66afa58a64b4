"""Keeps the text of a chat from becoming control tokens, with which it could forge a turn.

A mark goes inside each control token that the chat spells, before the template adds its own. The
tokenizer looks for control tokens first and drops the marks after, so it reads those as plain text.
"""

import re
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from pydantic import BaseModel
from tokenizers import AddedToken, Tokenizer, normalizers

from paceline.frontend.request.chat import Chat

# Two variation selectors in a row mean nothing in any text, and `repr` and `trim` leave them be.
_MARK = "\U000e01ef\U000e01ee"
_OWN_WORDS = ("system", "developer", "assistant")


def drop_marks(tokenizer: Tokenizer) -> None:
    own: Any = tokenizer.normalizer
    # Kept flat, since llguidance looks for a `Prepend` only one level down.
    several = isinstance(tokenizer.normalizer, normalizers.Sequence)
    steps = list(own) if several else [own] if own else []
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_MARK, ""), *steps])
    added = tokenizer.get_added_tokens_decoder().values()
    # These would be looked for only once the marks had gone.
    late: list[Any] = [t.__getstate__() for t in added if t.normalized and _is_control(t)]
    tokenizer.add_tokens([AddedToken(**each | {"normalized": False}) for each in late])


def _is_control(token: AddedToken) -> bool:
    """DeepSeek does not flag its turns' tokens as special, but they have the usual bars."""
    return token.special or bool(re.fullmatch(r"<[|\uff5c].+[|\uff5c]>", token.content))


class Quoter:
    def __init__(
        self,
        added: dict[int, AddedToken],
        ends: Collection[int],
        template: str,
        tags: Iterable[str],
    ) -> None:
        """`tags`, such as `<think>`, stay tokens where the operator or the model wrote them."""
        control = {t.content for index, t in added.items() if _is_control(t) or index in ends}
        named = {t.content for t in added.values() if t.content in template}
        self._own = _starts_of(control - set(tags))
        self._foreign = _starts_of(control | {each for each in named if re.match(r"[^\w\s]", each)})

    def __call__(self, chat: Chat) -> Chat:
        messages = [
            _marked(each, self._own if each.role in _OWN_WORDS else self._foreign)
            for each in chat.messages
        ]
        others = {
            n: _marked(getattr(chat, n), self._foreign) for n in ("tools", "chat_template_kwargs")
        }
        return chat.model_copy(update={"messages": messages, **others})


def _marked(value: Any, starts: re.Pattern[str]) -> Any:
    match value:
        case str():
            return starts.sub(rf"\g<0>{_MARK}", value)
        case list():
            return [_marked(each, starts) for each in value]
        case dict():
            return {_marked(key, starts): _marked(each, starts) for key, each in value.items()}
        case BaseModel():
            given = {name: getattr(value, name) for name in value.model_fields_set}
            return value.model_copy(update={k: _marked(v, starts) for k, v in given.items()})
    return value


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each, so that overlapping ones are all found."""
    starts = _branches(sorted(each for each in tokens if len(each) > 1), "{}(?={})")
    return re.compile(starts or "(?!)")


def _branches(words: list[str], form: str = "{}(?:{})") -> str:
    """As a trie, since a vocabulary may reserve a thousand tokens that all start alike."""
    return "|".join(
        first and form.format(re.escape(first), _branches([word[1:] for word in alike]))
        for first, alike in groupby(words, lambda word: word[:1])
    )
