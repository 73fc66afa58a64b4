"""Heads that come in a file beside the backbone, under Lucebox's names."""

from dataclasses import replace
from pathlib import Path

from paceline_workers.checkpoints import gguf_names
from paceline_workers.checkpoints.drafters.config import BlockCheckpoint
from paceline_workers.checkpoints.drafters.heads import CONFIDENCE, DOMINO_START
from paceline_workers.checkpoints.drafters.lucebox import HEAD_TENSORS
from paceline_workers.checkpoints.drafters.resolve import head_in
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.pickles import list_pickled
from paceline_workers.checkpoints.safetensors_files import list_tensors
from paceline_workers.checkpoints.weights import Stored, Weights
from paceline_workers.errors import PacelineError

# The names that Lucebox's converter reads, and then those that it writes.
_TENSORS = {
    "domino_start": DOMINO_START,
    "domino_gru.weight_ih_l0": "domino.input.weight",
    "domino_gru.bias_ih_l0": "domino.input.bias",
    "domino_gru.weight_hh_l0": "domino.recurrent.weight",
    "domino_gru.bias_hh_l0": "domino.recurrent.bias",
    "domino_head.W1": "domino.hidden",
    "domino_head.W2": "domino.output",
    "dspark_markov_head.markov_w1": "markov_head.markov_w1",
    "dspark_markov_head.markov_w2": "markov_head.markov_w2",
    "dspark_confidence_head": CONFIDENCE,
    "mtp.2.markov_head.markov_w1": "markov_head.markov_w1",
    "mtp.2.markov_head.markov_w2": "markov_head.markov_w2",
    "mtp.2.confidence_head.proj": CONFIDENCE,
} | HEAD_TENSORS


def add_heads(checkpoint: BlockCheckpoint, path: Path) -> BlockCheckpoint:
    config, backbone = checkpoint.config, checkpoint.weights
    if config.head:
        raise PacelineError(
            f"{backbone.source} already has a head ({config.head}), so {path} cannot add one"
        )
    spellings = gguf_names.inverse(_TENSORS)
    side = Weights(path, _list(path), lambda name: gguf_names.translate(name, spellings))
    side.rename(lambda name: gguf_names.translate(name, _TENSORS))
    width = config.stack.hidden_size
    if not (head := head_in(side, width, learned_start=True)):
        raise PacelineError(
            f"{path} holds no head under Lucebox's names, such as domino_start or "
            "dspark_markov_head.markov_w1.weight"
        )
    rows = [
        side.size(name, 0) for name in side.stored if name.endswith(("w1.weight", "output.weight"))
    ]
    vocab_size = config.vocab_size or max(rows, default=1)
    drafted = backbone.size("d2t", 0) if "d2t" in backbone else vocab_size
    side.check(head.shapes(width, vocab_size, drafted), optional=[f"{CONFIDENCE}.bias"])
    weights = replace(backbone, stored=backbone.stored | side.stored)
    return replace(checkpoint, config=config.model_copy(update={"head": head}), weights=weights)


def _list(path: Path) -> dict[str, Stored]:
    if path.suffix == ".safetensors":
        return list_tensors(path)
    if path.suffix == ".gguf":
        return GgufFile(path).tensors()
    return list_pickled(path)
