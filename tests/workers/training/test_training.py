"""The trainable drafter is the served one, it learns, and it resumes."""

from dataclasses import replace

import pytest
import torch

from paceline_workers.checkpoints.drafters import DrafterCheckpoint
from paceline_workers.checkpoints.drafters.checks import check_drafter
from paceline_workers.checkpoints.weights import Weights, held
from paceline_workers.drafter.block.host import BlockDrafter
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.requests import Plan, Request, Sampling
from paceline_workers.training import replay
from paceline_workers.training.corpus import Answer, Corpus
from paceline_workers.training.muon import orthogonalize
from paceline_workers.training.recipe import Recipe, requests_for, taps_for
from paceline_workers.training.trainer import Trainer
from tests.support import (
    PROMPT,
    TINY,
    backend,
    chain,
    drafter_engine,
    rounds_of,
    run,
    target_engine,
    tiny_target,
    wanted,
)

RECIPE = Recipe(
    answer_tokens=40, epochs=40, draft_vocab_size=128, head_rank=32, window=20,
    answers_per_step=2, anchors_per_answer=32,
)  # fmt: skip
TAPS = taps_for(tiny_target().config)
REQUESTS = requests_for([PROMPT, PROMPT[::-1]], TINY, frozenset(), RECIPE)


def make_trainer(folder, recipe=RECIPE):
    corpus = Corpus(folder)
    missing = [request for request in REQUESTS if request.id not in corpus]
    assert sum(corpus.generate(target_engine(TAPS), missing, recipe.window)) == len(missing)
    names = [request.id for request in REQUESTS]
    trainer = Trainer(tiny_target(), corpus.read, names, recipe, torch.device("cpu"))
    trainer.resume(folder / "saved")
    return trainer


@pytest.fixture(scope="module", params=["dspark", "domino", "none"])
def trained(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("corpus")
    trainer = make_trainer(folder, replace(RECIPE, head=request.param))
    losses = list(trainer.train(folder / "saved"))
    assert losses[-1] < losses[0] / 2
    return trainer, Corpus(folder).read(REQUESTS[0].id)


def test_the_student_computes_what_the_server_does(trained):
    trainer, answer = trained
    student, anchors = trainer.student, torch.tensor([40, 14, 27])
    previous = answer.tokens[anchors[:, None] + torch.arange(RECIPE.block_size)]
    logits, confidence, _ = student(answer.features, anchors, previous)

    checkpoint = DrafterCheckpoint(student.config, Weights(TINY, held(student.export())))
    check_drafter(checkpoint, tiny_target().config)
    drafter = BlockDrafter(DFlashModel(checkpoint, tiny_target(), backend(), 512, 32))
    for index, (anchor, *path) in enumerate(previous.tolist()):
        features, ask = answer.features[: anchors[index]], Ask(False, 9, 9, (), 0, 0)
        (block,) = drafter.propose([wanted(drafter, features, anchor, ask)])
        for depth in range(RECIPE.block_size):
            tokens, chances = block.guesses(tuple(path[:depth]))
            chance, column = logits[index, depth].softmax(0).max(0)
            assert tokens[0] == student.token_ids[column]
            assert chances[0] == pytest.approx(chance.item(), rel=1e-3)
            said = None if confidence is None else confidence[index, depth].sigmoid().item()
            assert block.confidence(tuple(path[:depth])) == pytest.approx(said, abs=1e-3)


def test_the_written_file_drafts_what_it_learned(trained, tmp_path):
    trainer, _ = trained
    trainer.export(tmp_path / "drafter.gguf", "test")
    drafter = drafter_engine(tmp_path / "drafter.gguf")
    read = drafter.proposer.model.config
    assert read.model_dump(exclude={"stack"}) == trainer.student.config.model_dump(
        exclude={"stack"}
    )
    rounds = rounds_of(run(target_engine(TAPS), REQUESTS[0], chain(5), LocalLink(drafter)))
    assert len(rounds) < 39 / 3


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    recipe = replace(RECIPE, epochs=5)
    unbroken, broken = make_trainer(tmp_path / "a", recipe), make_trainer(tmp_path / "b", recipe)
    losses, steps = list(unbroken.train(tmp_path / "end")), broken.train(tmp_path / "end")
    next(steps), next(steps)
    broken.save(tmp_path / "b" / "saved")
    resumed = make_trainer(tmp_path / "b", recipe)
    assert list(resumed.train(tmp_path / "end")) == losses[2:]
    assert torch.equal(resumed.student.fc.weight, unbroken.student.fc.weight)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_replay_has_the_rounds_that_serving_had(trained, tmp_path, monkeypatch, temperature):
    """Its prompt goes in pieces, and is longer than the window whose features are kept."""
    monkeypatch.setattr(replay, "PIECE_ROWS", 8)
    trained[0].export(tmp_path / "drafter.gguf", "test")
    served, replayed = (drafter_engine(tmp_path / "drafter.gguf", lookup=True) for _ in range(2))
    engine, kept, commits = target_engine(TAPS), [], []
    request = Request("a", [*PROMPT[::-1] * 2, *PROMPT], 60, Sampling(temperature, seed=5))
    engine.add(request, Plan("tree", 7, replay.PRICES, wait_for_draft=True), LocalLink(served))
    while engine.sequences:
        commits += engine.step(lambda s: kept.append(Answer.of(s, engine.features, 20, 60)))
    assert kept[0].first > 8
    assert replay.tokens_per_round(replayed, kept) == 59 / len(rounds_of(commits)) > 1


def test_a_later_student_goes_on_from_an_earlier_one_with_other_tokens(trained):
    trainer, answer = trained
    earlier, other = trainer.student, replace(answer, tokens=answer.tokens ^ 1)
    recipe = replace(RECIPE, head=earlier.config.lineage.replace("dflash", "none"))
    later = Trainer(tiny_target(), lambda _: other, ["a"], recipe, "cpu", earlier.memory()).student
    both = sorted(set(earlier.token_ids.tolist()) & set(later.token_ids.tolist()))
    assert not torch.equal(earlier.columns[both], later.columns[both])
    inputs = answer.features, torch.tensor([20]), torch.tensor([both[-RECIPE.block_size :]])
    before, after = (each(*inputs).logits[..., each.columns[both]] for each in (earlier, later))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(48, 100), (100, 48)])
def test_muon_in_bands_is_muon_on_each_band(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    shorter = shape.index(48)
    bands = [orthogonalize(band, None) for band in matrix.chunk(3, shorter)]
    torch.testing.assert_close(orthogonalize(matrix, 16), torch.cat(bands, shorter))
    assert (torch.linalg.svdvals(bands[0]) - 1).abs().max() < 0.35
