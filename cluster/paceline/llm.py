"""Offline batches from Python, in this process and without Ray."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from pydantic import ConfigDict, Field, ValidationError
from rich.console import Console
from rich.progress import Progress

from paceline.config import ENGINE_SETTINGS, read_settings
from paceline.frontend.request.chat import Chat
from paceline.frontend.request.options import MAX_TOP_LOGPROBS, Options
from paceline.outputs import RequestOutput, request_output
from paceline_workers.errors import PacelineError, describe

if TYPE_CHECKING:
    from paceline.frontend.reply.answer import Answer

T = TypeVar("T")
Prompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]


class SamplingParams(Options):
    """The HTTP API's options and defaults. `max_tokens` is 16, and None fills the context."""

    model_config = ConfigDict(strict=False)

    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: Literal[False] = False

    def __init__(self, **options: Any) -> None:
        try:
            options.setdefault("max_tokens", 16)
            super().__init__(**options)
        except ValidationError as error:
            raise PacelineError(describe(error)) from None


class LLM:
    """A target and its drafter. `settings` are those that concern the engines."""

    def __init__(self, model: str | None = None, **settings: Any) -> None:
        from paceline.serving.local import local_frontend

        read = read_settings({"model": model and str(model)} | settings)
        if cluster := read.model_fields_set - {"model", *ENGINE_SETTINGS, "lora_modules"}:
            raise PacelineError(f"{min(cluster)} is a setting of the server, not of LLM")
        # A loop of its own, so that it also works where one is running, as in a notebook.
        self._loop, stack = asyncio.new_event_loop(), AsyncExitStack()
        thread = threading.Thread(target=self._loop.run_forever, name="llm", daemon=True)
        thread.start()
        self._close = weakref.finalize(self, _shut_down, self._loop, thread, stack)
        unlimited = read.model_copy(update={"max_queued_requests": 2**31})
        self._frontend = self._run(stack.enter_async_context(local_frontend(unlimited)))
        self._at_once = 2 * read.max_num_seqs

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """A prompt is a text, token ids, or a mapping with `prompt` or `prompt_token_ids`."""
        one = isinstance(prompts, str | Mapping) or (
            len(prompts) > 0 and isinstance(prompts[0], int)
        )
        sources = [_source(each) for each in ([prompts] if one else prompts)]
        return self._batch(
            sources,
            sampling_params,
            lambda source, options: self._frontend.complete([source], options),
            use_tqdm,
        )

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = False,
        **options: Any,
    ) -> list[RequestOutput]:
        """`options` are a chat request's, such as `tools` and `chat_template_kwargs`."""
        batch: Any = [messages] if messages and isinstance(messages[0], Mapping) else messages
        chats = [Chat.read({"messages": list(each)} | options) for each in batch]
        return self._batch(chats, sampling_params, self._frontend.chat, use_tqdm)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _batch(
        self,
        sources: Sequence[T],
        params: SamplingParams | Sequence[SamplingParams] | None,
        start: Callable[[T, Options], Awaitable["Answer"]],
        show_progress: bool,
    ) -> list[RequestOutput]:
        each = (
            params if isinstance(params, Sequence) else [params or SamplingParams()] * len(sources)
        )
        if len(each) != len(sources):
            raise PacelineError(f"there are {len(sources)} prompts, but {len(each)} SamplingParams")

        async def finish(
            source: T, own: SamplingParams, answer: "Answer", room: asyncio.Semaphore
        ) -> RequestOutput:
            async with room:
                choices = await answer.whole()
            bar.advance(progress)
            return request_output(source, own.logprobs, own.prompt_logprobs, answer, choices)

        async def run() -> list[RequestOutput]:
            # All are checked before any runs, so that a bad last prompt wastes no time.
            started = [
                (s, own, await start(s, _options(own)))
                for s, own in zip(sources, each, strict=True)
            ]
            room = asyncio.Semaphore(self._at_once)
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(finish(*one, room)) for one in started]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            return [task.result() for task in tasks]

        with Progress(console=Console(stderr=True), disable=not show_progress) as bar:
            progress = bar.add_task("Prompts", total=len(sources))
            return self._run(run())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._close.alive:
            work.close()
            raise PacelineError("this LLM has been closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


def _shut_down(
    loop: asyncio.AbstractEventLoop, thread: threading.Thread, stack: AsyncExitStack
) -> None:
    closing = asyncio.run_coroutine_threadsafe(stack.aclose(), loop)
    closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if threading.current_thread() is not thread:  # The collector may run this on any thread.
        thread.join()
        loop.close()


def _source(prompt: Any) -> str | list[int]:
    match prompt:
        case str(text) | {"prompt": str(text)}:
            return text
        case [*ids] | {"prompt_token_ids": [*ids]} if all(type(token) is int for token in ids):
            return ids
    raise PacelineError(f"a prompt is a text or a list of token ids, not {prompt!r:.60}")


def _options(params: SamplingParams) -> Options:
    if params.prompt_logprobs is None:
        return params
    top = max(params.logprobs or 0, params.prompt_logprobs)
    return params.model_copy(update={"echo": True, "logprobs": top})
