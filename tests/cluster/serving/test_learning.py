"""Which drafter a learning server runs, and how it changes to another."""

import asyncio
import shutil

import pytest

from paceline.config import Settings, read_settings
from paceline.frontend.preflight import resolve_models
from paceline.loading.engines import load_colocated
from paceline.loading.learned import configured
from paceline.loading.placement import gpu_shares, placed
from paceline.router.policy import SpeculationOptions
from paceline.serving.learning import Promotions
from paceline.serving.metrics import learning_metrics, render
from paceline.serving.service import TargetService
from paceline_workers.errors import PacelineError
from paceline_workers.learning.folder import LearningFolder, Progress
from paceline_workers.link.local import LocalLink
from paceline_workers.requests import Request
from paceline_workers.training.corpus import Corpus
from paceline_workers.training.recipe import QUICK, taps_for
from paceline_workers.training.trainer import Trainer
from tests.support import DSPARK, GREEDY, PROMPT, SMOL, TINY, target_engine, tiny_target, tokens_of

TAPS = taps_for(tiny_target().config)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """An untrained drafter's file."""
    corpus = Corpus(tmp_path_factory.mktemp("student"))
    list(corpus.generate(target_engine(TAPS), [Request("a", PROMPT, 20)], QUICK.window))
    Trainer(tiny_target(), corpus.read, ["a"], QUICK, "cpu").export(corpus.folder / "a.gguf", "a")
    return corpus.folder / "a.gguf"


def learning(tmp_path, drafter="lookup", model=TINY, **more):
    settings = Settings(model=model, drafter=drafter, learn=str(tmp_path / "learned"), **more)
    return settings, resolve_models(settings)


def promote(models, path):
    folder = LearningFolder(models.learn)
    shutil.copy(path, folder.drafter)
    state = folder.read()
    state.beats, state.progress.promotions = configured(models), state.progress.promotions + 1
    folder.write(state)


@pytest.mark.parametrize("first", ["lookup", TINY], ids=["lookup", "a small model"])
def test_a_stream_goes_on_across_a_swap(tmp_path, student, first):
    settings, models = learning(tmp_path, first, dtype="float32", placement="colocated")
    engine, old = load_colocated(settings, models)
    promote(models, student)
    new = Promotions(settings, models, 0).load()

    async def stream():
        service = TargetService(engine, settings, None)
        service.link, commits, step = LocalLink(old), [], engine.step
        loop, links = asyncio.get_running_loop(), [LocalLink(new)]

        async def swap():
            service.replace_link(links.pop())

        def swapping_step(on_finish):
            if links and engine.sequences["a"].generated > 5:
                asyncio.run_coroutine_threadsafe(swap(), loop).result()
            return step(on_finish)

        engine.step = swapping_step
        async for more in service.generate(Request("a", PROMPT, 40), SpeculationOptions("tree", 3)):
            commits += more
        service.close()
        return commits

    commits = asyncio.run(stream())
    assert tokens_of(commits) == GREEDY[:40]
    assert {commit.round.mode for commit in commits[1:]} == {"tree"}
    assert (old.requests, old.busy_seconds > 0, new.busy_seconds > 0) == (0, True, True)


def test_a_learned_drafter_replaces_only_the_one_that_it_beat(tmp_path, student):
    def taps_of(drafter):
        proposer = Promotions(*learning(tmp_path, drafter), 0).load().proposer
        return (
            proposer and proposer.contexts.feature_width // tiny_target().config.stack.hidden_size
        )

    _, models = learning(tmp_path)
    assert (models.taps, taps_of("lookup")) == (TAPS, None)
    promote(models, student)
    assert (taps_of("lookup"), taps_of(TINY)) == (len(TAPS), 0)
    LearningFolder(models.learn).drafter.write_bytes(b"GGUF")
    assert taps_of("lookup") is None


@pytest.mark.download
def test_it_can_start_from_the_packaged_drafter(tmp_path):
    _, models = learning(tmp_path, None, SMOL)
    assert models.taps == resolve_models(Settings(model=SMOL)).taps != ()


def test_what_cannot_learn_is_refused(tmp_path):
    with pytest.raises(
        PacelineError, match=r"learn reads the target's layers .* reads \[1, 3, 4\]"
    ):
        learning(tmp_path, DSPARK)
    with pytest.raises(PacelineError, match="start from lookup"):
        read_settings({"learn": "a", "drafter": "none"})
    with pytest.raises(PacelineError, match="but learn is not"):
        read_settings({"learn_max_bytes": 2**30})
    with pytest.raises(PacelineError, match="learn needs placement split"):
        gpu_shares(*learning(tmp_path, placement="colocated"), gpus=1)


def test_on_a_gpu_room_is_kept_for_the_drafter_to_come(tmp_path):
    settings, models = learning(tmp_path)
    assert gpu_shares(placed(settings, models, 1), models, 1) == (0.75, 0.25)


def test_progress_is_in_the_metrics():
    text = render({"t": learning_metrics(Progress(step=3, steps=10, serving=1.5))}, {}).decode()
    assert 'paceline_learning_steps_left{replica="t"} 7.0' in text
    assert 'paceline_learning_tokens_per_round{drafter="serving",replica="t"} 1.5' in text
    assert "candidate" not in text
