"""From settings and prompt texts to a corpus of answers, and a trainer over it."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from paceline.commands.support.prompt_writer import write_prompts
from paceline.commands.support.prompts import BUILT_IN, Prompt, read_prompts
from paceline.config import Settings
from paceline.frontend.preflight import resolve_models
from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.loading.backends import cpu_threads
from paceline.loading.engines import load_target
from paceline_workers.checkpoints.files import read_json, write_atomically
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.errors import PacelineError
from paceline_workers.requests import Request
from paceline_workers.training.corpus import BATCH, Answer, Corpus
from paceline_workers.training.recipe import Recipe, digest, requests_for, taps_for
from paceline_workers.training.trainer import Trainer

logger = logging.getLogger(__name__)

HELD_OUT_EVERY = 41  # A prime, so that it never keeps step with the sets taking turns.
_WRITTEN_AT_ONCE = 2 * BATCH


class TrainingRun:
    def __init__(
        self,
        settings: Settings,
        prompts: Sequence[str] | int,
        recipe: Recipe,
        work: Path,
        minutes: float | None,
    ) -> None:
        """`prompts` are texts, or else how many the model should write."""
        self._settings = settings.model_copy(update={"drafter": "none", "max_num_seqs": BATCH})
        models = resolve_models(self._settings)
        self._target, self._recipe, self._work = open_target(models.target), recipe, work
        config = self._target.config
        self.models = replace(models, taps=taps_for(config))
        self._tokenizer = Tokenizer(config, models.template_options, models.chat_template)
        self._written = work / f"prompts-{digest(models.target)}.json"
        self._texts: list[str] = []
        self._fitting: list[str] = []
        self._requests: list[Request] = []
        self._own, self._minutes = isinstance(prompts, int), minutes
        if isinstance(prompts, int):
            self.total = prompts
            self._add(read_json(self._written, required=False).get("prompts", [])[:prompts])
        else:
            self._add(prompts)
            self.total = len(self._requests)
        self._corpus = Corpus(work / "answers")

    @property
    def answered(self) -> int:
        return sum(request.id in self._corpus for request in self._requests)

    @property
    def checkpoint(self) -> Path:
        """It exists once the same command has gone on from these answers to training."""
        asked = self._recipe, self.total, self._minutes
        return self._work / f"{digest(asked, self._names(held_out=False))}.pt"

    def generate(self) -> Iterator[int]:
        """Yields the number of prompts that each step has finished."""
        engine = None
        while True:
            missing = [request for request in self._requests if request.id not in self._corpus]
            seeds = range(len(self._texts), self.total)[:_WRITTEN_AT_ONCE]
            if not (missing or seeds):
                return
            engine = engine or load_target(self._settings, self.models)
            if missing:
                yield from self._corpus.generate(engine, missing, self._recipe.window)
            else:
                self._add(write_prompts(engine, self._tokenizer, seeds))
                self._save_written()

    def trainer(self) -> Trainer:
        torch.set_num_threads(cpu_threads(self._settings))
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        names = self._names(held_out=False)
        trainer = Trainer(self._target, self._corpus.read, names, self._recipe, device)
        trainer.resume(self.checkpoint)
        return trainer

    def held_out(self) -> list[Answer]:
        return [self._corpus.read(name) for name in self._names(held_out=True)]

    def unseen(self) -> list[Prompt]:
        """Prompts to measure on: the user's held-out ones, or else those of `paceline bench`."""
        trained = {text for at, text in enumerate(self._fitting, start=1) if at % HELD_OUT_EVERY}
        own = [] if self._own else self._fitting[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
        texts = own or [each.prompt for each in read_prompts(BUILT_IN) if self._encode(each.prompt)]
        return [Prompt(prompt=text) for text in texts if text not in trained]

    def _names(self, held_out: bool) -> list[str]:
        return [
            request.id
            for at, request in enumerate(self._requests, start=1)
            if (at % HELD_OUT_EVERY == 0) == held_out and request.id in self._corpus
        ]

    def _encode(self, text: str) -> list[int] | None:
        """None if it leaves no room for an answer."""
        chat = self._tokenizer.render_chat([{"role": "user", "content": text}])
        prompt = self._tokenizer.encode(chat, add_special_tokens=False)
        fits = len(prompt) + self._recipe.answer_tokens <= self.models.max_model_len
        return prompt if fits else None

    def _add(self, texts: Sequence[str]) -> None:
        fitting = [(text, prompt) for text in texts if (prompt := self._encode(text))]
        tokens, limit = self._recipe.answer_tokens, self.models.max_model_len
        too_long = f"leave no room for {tokens} tokens within {limit}"
        if texts and not fitting:
            raise PacelineError(f"all the prompts {too_long}")
        if len(fitting) < len(texts):
            logger.warning("Skipping %d prompts that %s", len(texts) - len(fitting), too_long)
        prompts, ends = [prompt for _, prompt in fitting], self._tokenizer.end_token_ids
        first = len(self._requests)
        self._requests += requests_for(prompts, self.models.target, ends, self._recipe, first)
        self._fitting += [text for text, _ in fitting]
        self._texts += texts

    def _save_written(self) -> None:
        text = json.dumps({"prompts": self._texts}, indent=0)
        write_atomically(self._written, lambda path: path.write_text(text))
