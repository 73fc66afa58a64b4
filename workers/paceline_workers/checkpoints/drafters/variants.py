"""Keys that Paceline does not read, and that would make a drafter compute something else.

A misread drafter gives the right text slowly, so nobody would find out. Most variants have tensors
of their own and are refused for those. These checks are for the rest.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.gguf_names import BACKBONE_KEYS
from paceline_workers.errors import PacelineError

_ARITHMETIC = re.compile(
    r"causal|bidirectional|anchor|shift|window|chunk|sink|attention_(mode|type)|rope|rotary|alibi|"
    r"scal(e|ar|ing)|multiplier|softcap|clip|clamp|activation|residual|fusion|log_snr|"
    r"norm_(before|after|output|type)|(pre|post|sandwich)_?norm|use_bias_"
)
# For training or the record, or left by a trainer that copies the config of a target with experts.
_IDLE = re.compile(
    r"loss|train|grad|dropout|head_alpha|(num|max)_anchors|num_context_|rout(er|ed)|"
    r"version|name|path|comment|description|note|(^|\.)_"
)
_USUAL = {"attention_mode": "gqa", "gating": "per-head", "use_aux_hidden_state": True}
_FACTOR = re.compile(r"(scale|multiplier|factor)$")


def refuse_unknown(
    source: Path, keys: Mapping[str, Any], known: Collection[str], own_table: bool = False
) -> None:
    """Among a library's keys only the name can tell. In a drafter's `own_table`, all count."""
    for key, value in keys.items():
        usual = 1 if _FACTOR.search(key) and value is not True else _USUAL.get(key)
        if not value or value == usual or key in known or _IDLE.search(key):
            continue
        if own_table or _ARITHMETIC.search(key):
            raise PacelineError(
                f"{source}: {key} is {value!r:.80}, which Paceline does not implement. "
                "Use another drafter, or remove the key if it does not affect drafting"
            )


def refuse_unknown_in_gguf(file: GgufFile, known: Collection[str]) -> None:
    """Among the keys of its architecture."""
    own = {k: v for k, v in file.keys.items() if k.startswith(f"{file.architecture}.")}
    refuse_unknown(file.path, own, set(map(file.full_name, (*BACKBONE_KEYS, *known))))
