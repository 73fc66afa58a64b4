"""Replies are recorded within bounds, and only a drafter that does better is promoted."""

import json
import os
from dataclasses import replace

import pytest
import torch

from paceline_workers.checkpoints.targets import open_target
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.errors import PacelineError
from paceline_workers.learning import learner, replies
from paceline_workers.learning.folder import LearningFolder
from paceline_workers.learning.learner import Learner
from paceline_workers.learning.replies import Recorder, list_replies
from paceline_workers.requests import Request, Sampling
from paceline_workers.training.corpus import Corpus
from paceline_workers.training.recipe import Recipe, taps_for
from tests.support import (
    OFF,
    PROMPT,
    TARGETS,
    TINY,
    drafter_engine,
    target_engine,
    tiny_target,
    with_adapters,
)

TAPS = taps_for(tiny_target().config)


@pytest.fixture
def folder(tmp_path):
    made = LearningFolder(str(tmp_path / "learned"))
    made.claim("tiny", tiny_target())
    return made


def hot(number, **fields):
    """So hot that a reply is mostly its noise, which any model can draft and lookup cannot."""
    return Request(str(number), [number, *PROMPT], 24, Sampling(30, seed=number), **fields)


def record(folder, requests, max_bytes=2**30, target=None):
    engine, corpus = target_engine(TAPS, target=target), Corpus(folder.replies)
    recorder = Recorder(corpus, engine.features, max_bytes)
    for request in requests:
        engine.add(request, OFF)
    while engine.sequences:
        engine.step(recorder.offer)
        recorder.flush()
    return [corpus.read(each.name) for each in list_replies(corpus)]


def test_salted_short_and_repeated_requests_are_left_out(folder):
    again = replace(hot(1), id="again", sampling=Sampling())
    requests = [hot(1), hot(2, cache_salt="mine"), replace(hot(3), max_tokens=7), again]
    (kept,) = record(folder, requests)
    assert (kept.tokens[: kept.prompt_length].tolist(), kept.seed) == (hot(1).prompt, 1)


def test_an_adapter_s_replies_are_left_out(folder):
    assert not record(folder, [hot(1, adapter="all")], target=with_adapters(TINY, "all"))


def test_a_long_reply_is_cut_and_keeps_one_window_of_its_prompt_s_features(folder, monkeypatch):
    monkeypatch.setattr(replies, "MAX_TOKENS", 10)
    (kept,) = record(folder, [replace(hot(1), prompt=[7, 8, 9] * 100)])
    assert (len(kept.tokens), kept.first) == (310, 300 - Recipe.window)


def test_the_oldest_replies_make_room(folder):
    record(folder, [hot(0)])
    (first,) = list_replies(Corpus(folder.replies))
    for number in range(1, 5):
        kept = record(folder, [hot(number)], max_bytes=3 * first.size)
    assert sorted(answer.seed for answer in kept) == [2, 3, 4]


def test_a_failure_to_store_is_logged_once_and_harms_no_request(folder, monkeypatch, caplog):
    monkeypatch.setattr(Corpus, "path", lambda self, name: self.folder / "absent" / name)
    monkeypatch.setattr(replies.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(replies.logger, "propagate", False)
    assert record(folder, [hot(1), hot(2)]) == []
    assert caplog.text.count("are not being stored") == 1


def test_a_folder_is_for_one_model_in_any_format_and_of_one_version(tmp_path):
    folder, qwen = LearningFolder(str(tmp_path / "a" / "b")), TARGETS / "qwen3"
    folder.claim("first", open_target(str(qwen / "hf")))
    folder.claim("a copy", open_target(str(qwen / "model-f32.gguf")))
    for private in (folder.path, Corpus(folder.replies).folder):
        assert private.stat().st_mode & 0o777 == 0o700
    with pytest.raises(PacelineError, match="from first, which is not the same model as tiny"):
        folder.claim("tiny", tiny_target())
    with pytest.raises(PacelineError, match="Name a folder that is new or empty"):
        LearningFolder(str(tmp_path)).claim("tiny", tiny_target())
    with pytest.raises(PacelineError, match="cannot learn in"):
        LearningFolder(str(folder.state)).claim("tiny", tiny_target())
    folder.state.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(PacelineError, match="format_version 2"):
        folder.claim("first", open_target(str(qwen / "hf")))


@pytest.fixture
def start(folder, monkeypatch):
    monkeypatch.setattr(learner, "MIN_CYCLE", 1000)
    threads = torch.get_num_threads()

    def load(path):
        return drafter_engine(path, lookup=True) if path else DrafterEngine(None, ["lookup"])

    yield lambda configured="lookup", load=load: Learner(folder, tiny_target(), configured, load)
    torch.set_num_threads(threads)


def test_it_promotes_what_does_better_on_replies_that_it_did_not_train_on(
    folder, start, monkeypatch
):
    trained_on, make = set(), learner.Trainer
    monkeypatch.setattr(learner, "Trainer", lambda *a: trained_on.update(a[2]) or make(*a))
    record(folder, map(hot, range(10)))
    first = start()
    assert not first.advance()
    record(folder, map(hot, range(10, 70)))
    assert first.advance()
    stored, state = list_replies(Corpus(folder.replies)), folder.read()
    assert trained_on == {each.name for each in stored if not each.held_out} != set()
    assert (state.beats, state.progress.promotions, state.progress.steps) == ("lookup", 1, 0)
    assert state.progress.serving > 1.2

    # After a restart it goes on, and keeps a drafter that the next does not beat.
    promoted = folder.drafter.read_bytes()
    monkeypatch.setattr(learner, "_MARGIN", 10)
    assert start().advance()
    progress = folder.read().progress
    assert (progress.cycles, progress.promotions) == (2, 1)
    assert progress.tokens == state.progress.tokens == 24 * len(trained_on)
    assert folder.drafter.read_bytes() == promoted


def test_what_a_crash_leaves_is_cleared_away(folder, start):
    record(folder, map(hot, range(70)))
    partial, cut = folder.replies / "a.safetensors.1.partial", folder.replies / "b.safetensors"
    for path in (partial, cut, folder.student, folder.drafter):
        path.write_bytes(b"\0" * 3)
    os.utime(partial, (0, 0))
    folder.write(folder.read().model_copy(update={"beats": "lookup"}))
    assert start().advance()
    assert (partial.exists(), cut.exists()) == (False, False)
    assert drafter_engine(folder.drafter).proposer


def test_a_backlog_is_no_longer_than_what_is_still_stored(folder, start):
    record(folder, map(hot, range(70)))
    state = folder.read()
    state.progress.tokens = 10**9
    folder.write(state)
    late = start()
    assert [late.advance(), late.advance()] == [True, False]
