"""Fixtures' paths, and the small doubles that several test modules share."""

import json
import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.loading.pairing import match_vocabularies
from paceline_kernels.select import cpu_backend
from paceline_workers.checkpoints.drafters import open_drafter
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.checkpoints.targets.lora import open_adapter
from paceline_workers.drafter.block.host import BlockDrafter
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.drafter.kinds import PROPOSERS, Parts
from paceline_workers.drafter.proposer import Context, Wanted
from paceline_workers.link.messages import Draft, DraftReply
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Plan
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.verifier import Verifier

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
GOLDEN = DATA / "golden"
TARGETS = DATA / "golden-targets"
STEPWISE = DATA / "stepwise"
LORA = DATA / "lora"
TINY = str(GOLDEN / "target")
DSPARK = str(GOLDEN / "drafters" / "deepspec_dspark")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_EXPECTED = json.loads((GOLDEN / "target" / "expected.json").read_text())
PROMPT, GREEDY = _EXPECTED["prompt_ids"], _EXPECTED["greedy_ids"]
ADAPTED = json.loads((LORA / "expected.json").read_text())["tokens"]

OFF = Plan()
ABSENT = object()


def _changed(values, changes):
    """Nested tables are merged, and ABSENT removes."""
    merged = dict(values)
    for key, change in (changes or {}).items():
        nested = isinstance(change, dict) and isinstance(values.get(key), dict)
        merged[key] = _changed(values[key], change) if nested else change
    return {key: value for key, value in merged.items() if value is not ABSENT}


def edited(source, tmp_path, config=None, tensors=None):
    """A copy of a folder or GGUF file with other keys and tensors."""
    if Path(source).is_file():
        return _edited_gguf(source, tmp_path / "a model.gguf", config, tensors)
    folder = shutil.copytree(source, tmp_path / "a model", dirs_exist_ok=True)
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(_changed(values, config)))
    stored = _changed(load_file(f"{source}/model.safetensors"), tensors)
    save_file({k: v.clone() for k, v in stored.items()}, folder / "model.safetensors")
    return str(folder)


def _edited_gguf(source, path, keys, tensors):
    reader = gguf.GGUFReader(source)
    keys = _changed({k: f.contents() for k, f in reader.fields.items() if k[:4] != "GGUF"}, keys)
    stored = _changed({t.name: (t.data, t.tensor_type) for t in reader.tensors}, tensors)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in stored.items():
        data, kind = value if isinstance(value, tuple) else (np.asarray(value), None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return str(path)


def chain(budget):
    return Plan("chain", budget, wait_for_draft=True)


def tree(budget):
    return Plan("tree", budget, wait_for_draft=True)


def backend(quantized=False, cache="auto"):
    return cpu_backend(torch.float16 if quantized else torch.float32, quantized, 2, cache)


@cache
def tiny_target():
    return open_target(TINY)


def with_adapters(path, *names):
    target = open_target(str(path))
    adapters = {name: open_adapter(str(LORA / name), target.config) for name in names}
    return replace(target, adapters=adapters)


def block_drafter(ref=DSPARK, pages=256, positions=512, target=None, on=None, **overrides):
    target = target or tiny_target()
    checkpoint = open_drafter(str(ref), target.config, Overrides(**overrides))
    return BlockDrafter(DFlashModel(checkpoint, target, on or backend(), positions, pages))


def stepwise_drafter(ref, target, on=None, max_rows=256, matched=False, graphs=True):
    """Unless `matched`, it also drafts the padding ids, which random models do choose."""
    checkpoint = open_drafter(str(ref), target.config)
    checkpoint = match_vocabularies(checkpoint, target.config) if matched else checkpoint
    parts = Parts(checkpoint, target, on or backend(), 512, 256, None, None, graphs, max_rows)
    return PROPOSERS[type(checkpoint.config)](parts)


def wanted(drafter, features, anchor, ask, context=None):
    """A request for a block after these further features."""
    context = context or Context()
    drafter.contexts.extend([(context, len(features))], [features])
    return Wanted(context, anchor, ask)


def drafter_engine(ref=DSPARK, lookup=False, **options):
    return DrafterEngine(block_drafter(ref, **options), ["lookup"] * lookup)


def target_engine(
    taps=(1, 3, 4),
    pages=256,
    max_num_seqs=16,
    chunk_rows=64,
    on=None,
    target=None,
    max_cached=0,
    snapshots=0,
):
    model = TargetModel(
        target or tiny_target(), on or backend(), 512, pages, taps, max_num_seqs + snapshots
    )
    return TargetEngine(Verifier(model), chunk_rows, max_cached, snapshots)


def finish(engine):
    """Step until idle. Returns each request's commits."""
    commits = {}
    while engine.sequences:
        for commit in engine.step():
            commits.setdefault(commit.request_id, []).append(commit)
    engine.drafting.flush()
    return commits


def run(engine, request, plan=OFF, link=None):
    engine.add(request, plan, link)
    return finish(engine)[request.id]


def tokens_of(commits):
    return [token for commit in commits for token in commit.tokens]


def rounds_of(commits):
    return [commit.round for commit in commits if commit.round]


class ReplayLink:
    """A drafter that knows the whole text, so that long blocks are accepted.

    In a tree it puts a wrong sibling before the right path, so that kept rows must be moved.
    """

    alive = local = True

    def __init__(self, text):
        self.text, self.seen, self.reply = list(text), {}, None

    def send(self, request):
        drafts = {}
        for update in request.updates:
            seen = self.seen[update.request_id] = self.seen.get(update.request_id, 0) + len(
                update.tokens
            )
            if ask := update.ask:
                decoys = int(ask.branching and ask.budget > 1 and seen < len(self.text))
                right = self.text[seen : seen + min(ask.budget - decoys, ask.max_depth)]
                path = [0, *range(1 + decoys, decoys + len(right))][: len(right)]
                wrong = [self.text[seen] ^ 1] if decoys else []
                drafts[update.request_id] = Draft(wrong + right, [-1, *[0] * decoys, *path])
        self.reply = DraftReply(request.round, drafts)

    def receive(self, timeout):
        reply, self.reply = self.reply, None
        return reply

    def close(self):
        self.alive = False


def program(name):
    found = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    return found or pytest.skip(f"{name} is not installed; see CONTRIBUTING.md")
