"""What is checked before a server starts, so that a bad file is not found by a request."""

from paceline.config import Settings
from paceline.frontend.request.defaults import read_defaults
from paceline.loading.learned import with_learning
from paceline.loading.models import Models, choose_models
from paceline.loading.vocabulary import read_vocabulary


def resolve_models(settings: Settings) -> Models:
    """The target and the drafter, once the front end's own files have been read too."""
    models, target = choose_models(settings, Models)
    read_vocabulary(target.source)
    read_defaults(target.source)
    return with_learning(models, settings, settings.learn) if settings.learn else models
