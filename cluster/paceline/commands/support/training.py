"""From settings and prompt texts to a corpus of answers, and a trainer over it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from paceline.config import Settings
from paceline.frontend.preflight import resolve_models
from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.loading.backends import cpu_threads
from paceline.loading.engines import load_target
from paceline_workers.errors import PacelineError
from paceline_workers.training.corpus import BATCH, Answer, Corpus
from paceline_workers.training.recipe import Recipe, digest, requests_for, taps_for
from paceline_workers.training.trainer import Trainer

logger = logging.getLogger(__name__)

HELD_OUT_EVERY = 41  # A prime, so that it never keeps step with the sets taking turns.


class TrainingRun:
    def __init__(
        self, settings: Settings, texts: Sequence[str], recipe: Recipe, work: Path
    ) -> None:
        self._settings = settings.model_copy(update={"drafter": "none", "max_num_seqs": BATCH})
        models = resolve_models(self._settings)
        self._target, self._recipe = models.open_target(), recipe
        config = self._target.config
        self.models = replace(models, taps=taps_for(config))

        tokenizer = Tokenizer(config, models.template_options, models.chat_template)
        chats = (tokenizer.render_chat([{"role": "user", "content": text}]) for text in texts)
        prompts = [tokenizer.encode(chat, add_special_tokens=False) for chat in chats]
        room = models.max_model_len - recipe.answer_tokens
        fitting = [prompt for prompt in prompts if len(prompt) <= room]
        too_long = f"leave no room for {recipe.answer_tokens} tokens within {models.max_model_len}"
        if not fitting:
            raise PacelineError(f"all the prompts {too_long}")
        if len(fitting) < len(prompts):
            logger.warning("Skipping %d prompts that %s", len(prompts) - len(fitting), too_long)
        self.requests = requests_for(fitting, models.target, tokenizer.end_token_ids, recipe)
        self._corpus = Corpus(work / "answers")
        self.checkpoint = work / f"{digest(recipe, [each.id for each in self.requests])}.pt"

    @property
    def answered(self) -> int:
        return sum(request.id in self._corpus for request in self.requests)

    def generate(self) -> Iterator[int]:
        if missing := [request for request in self.requests if request.id not in self._corpus]:
            engine = load_target(self._settings, self.models)
            yield from self._corpus.generate(engine, missing, self._recipe.window)

    def trainer(self) -> Trainer:
        torch.set_num_threads(cpu_threads(self._settings))
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        names = [each.id for at, each in enumerate(self.requests, start=1) if at % HELD_OUT_EVERY]
        trainer = Trainer(self._target, self._corpus.read, names, self._recipe, device)
        trainer.resume(self.checkpoint)
        return trainer

    def held_out(self) -> list[Answer]:
        requests = self.requests[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
        return [self._corpus.read(request.id) for request in requests]
