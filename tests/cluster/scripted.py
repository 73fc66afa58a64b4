"""A real engine whose target wants to write a given text, and whose drafter knows it."""

import contextlib
from functools import partial
from unittest import mock

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support import TARGETS, TINY, ReplayLink

_TURNS = """{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}
{%- for m in messages %}|{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}
{%- for c in m.tool_calls %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}
{%- endfor %}{% if add_generation_prompt %}|assistant:"""
_OFF = "{% if enable_thinking is false %}<think></think>"
TEMPLATES = {
    "qwen3": _TURNS + _OFF + "{% endif %}{% endif %}{# <tool_call> #}",
    "qwen3.5": _TURNS + _OFF + "{% else %}<think>{% endif %}{% endif %}{# <tool_call> #}",
    "llama": _TURNS + "{% endif %}{# ipython parameters #}",
    "plain": _TURNS + "{% endif %}",
}
# The first has a token for each tag, and the second spells them out.
MODELS = {"tokens": str(TARGETS / "qwen3" / "hf"), "spelt": TINY}
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "7"]}, "hot": {"type": "boolean"}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]
HELLO = [{"role": "user", "content": "Hi"}]


def tagged(arguments):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


class _ScriptLink(ReplayLink):
    def __init__(self, script):
        super().__init__([])
        self._script = script

    def send(self, request):
        for update in request.updates:
            if update.prompt_length:
                self.text = update.tokens[: update.prompt_length] + self._script
        super().send(request)


@contextlib.contextmanager
def _wanting(script, service):
    engine = service._engine
    choose = engine.verifier._choose

    def scripted(job, logits, row):
        (own,) = (s for s in engine.sequences.values() if s.pages is job.segment.pages)
        place = job.segment.cached + job.segment.depth(row) + 1 - len(own.request.prompt)
        logits[row - job.scored.start, script[place]] += 1000
        return choose(job, logits, row)

    with mock.patch.object(engine.verifier, "_choose", scripted):
        yield


def noting_prompts(path, service):
    """A rig that writes down the tokens of each prompt that reaches the engine."""
    add = service._engine.add

    def noting(request, *rest):
        with path.open("a") as file:
            print(list(request.prompt), file=file)
        add(request, *rest)

    return mock.patch.object(service._engine, "add", noting)


class Scripted:
    def __init__(self, serve, template, model="tokens", **settings):
        options = {"model": MODELS[model], "drafter": "lookup", "served_model_name": "m"}
        self._server = serve(chat_template=TEMPLATES[template], **options | settings)

    def __enter__(self):
        self._server.__enter__()
        return self

    def __exit__(self, *failure):
        self._server.__exit__(*failure)

    def __getattr__(self, name):
        return getattr(self._server, name)

    @contextlib.contextmanager
    def saying(self, text):
        """And then its end token. Masks and penalties still apply."""
        tokenizer = self.frontend.tokenizer
        script = tokenizer.encode(text, False) + [max(tokenizer.end_token_ids)] * 300
        with self.rigged(partial(_wanting, script)), self.drafting_with(_ScriptLink(script)):
            yield

    def chat(self, mode="off", budget=None, **fields):
        """The message and the finish reason, checked to be the same streamed and not."""
        extra = {"speculation": {"mode": mode, "budget": budget}} | fields
        options = {"model": "m", "messages": HELLO, "temperature": 0, "max_tokens": 200}
        with openai.OpenAI(base_url=f"{self.url}/v1", api_key="x", max_retries=0) as client:
            whole = client.chat.completions.create(**options, extra_body=extra)
            state = ChatCompletionStreamState()
            for chunk in client.chat.completions.create(**options, extra_body=extra, stream=True):
                state.handle_chunk(chunk)
        assert mode == "off" or whole.speculation["accepted"] > 0
        (result, streamed) = map(_summary, (whole, state.current_completion_snapshot))
        assert result == streamed
        return result


def _summary(reply):
    (choice,) = reply.choices
    message, calls = choice.message, choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    made = [(call.function.name, call.function.arguments) for call in calls]
    return getattr(message, "reasoning", ""), message.content or "", made, choice.finish_reason
