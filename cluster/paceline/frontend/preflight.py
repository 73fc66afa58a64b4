"""What is checked before a server starts, so that a bad file is not found by a request."""

import hashlib
import json
from dataclasses import replace

from paceline.config import Settings
from paceline.frontend.request.chat import Templated
from paceline.frontend.request.defaults import read_defaults, read_sampling
from paceline.loading.learned import with_learning
from paceline.loading.models import Models, choose_models
from paceline.loading.vocabulary import read_vocabulary


def resolve_models(settings: Settings) -> Models:
    """The target and the drafter, once the front end's own files have been read too."""
    overrides = json.loads(settings.override_generation_config or "{}")
    sampling = read_sampling(overrides, "override_generation_config")
    models, target = choose_models(settings, Models)
    Templated.read({"chat_template_kwargs": dict(models.template_options)})
    if settings.generation_config == "auto":
        sampling = read_defaults(target.source) | sampling
    models = replace(models, sampling=sampling)
    tokens = sorted(read_vocabulary(target.source).tokenizer.get_vocab().items())
    digest = hashlib.sha256(repr(tokens).encode()).hexdigest()
    models = replace(models, vocabulary=digest, hidden_size=target.stack.hidden_size)
    return with_learning(models, settings, settings.learn) if settings.learn else models
