"""The multi-token prediction (MTP) head that Qwen3-Next, 3.5 and 3.6 carry beside their layers."""

from dataclasses import replace
from pathlib import Path

from paceline_workers.checkpoints.drafters.checks import check_pair
from paceline_workers.checkpoints.drafters.config import DrafterCheckpoint, DrafterConfig
from paceline_workers.checkpoints.formats import Form, Maker, weights_in
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.gguf_names import inverse, translate
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.stack import EMBEDDING, FINAL_NORM, HEAD, Attention, Stack
from paceline_workers.checkpoints.targets import TargetConfig, folder, llamacpp
from paceline_workers.checkpoints.targets.families import Family
from paceline_workers.checkpoints.weights import Shapes, Weights
from paceline_workers.errors import PacelineError

MTP = "mtp"
"""What `--drafter` calls the target's own head."""

_TARGET_NORM = "target_norm.weight"
# Theirs to ours, which end in `norm` because that is how a family finds its zero-centred norms.
_FOLDER_NAMES = {"pre_fc_norm_embedding": "embedding_norm", "pre_fc_norm_hidden": "hidden_norm"}
_GGUF_NAMES = {
    "eh_proj": "fc",
    "enorm": "embedding_norm",
    "hnorm": "hidden_norm",
    "shared_head_norm": "norm",
    "embed_tokens": "embed_tokens",
    "shared_head_head": "lm_head",
}


class MtpConfig(DrafterConfig):
    """One full-attention layer like the target's, which reads the target's last residual."""

    @property
    def lineage(self) -> str:
        return MTP

    def shapes(self) -> Shapes:
        """Without the embedding and the head."""
        width = self.stack.hidden_size
        norms = {f"{name}_norm.weight": (width,) for name in ("target", "embedding", "hidden")}
        return self.stack.shapes() | norms | {"fc.weight": (width, 2 * width)}


def read_own(target: TargetConfig | None, overrides: Overrides) -> DrafterCheckpoint[MtpConfig]:
    if target is None:
        raise PacelineError(f"{MTP} means the head inside a model: name that with --target")
    _require_head(target)
    # The file does not know of a `rope_scaling` that the user has given the target.
    config = _config(target.stack, target.vocab_size)
    return replace(read(target.source, target, overrides), config=config)


def read(
    path: Path, target: TargetConfig | None, overrides: Overrides
) -> DrafterCheckpoint[MtpConfig]:
    """The head in a target's folder or GGUF file, or in a GGUF file that holds nothing else."""
    checkpoint = _read_folder(path) if path.is_dir() else _read_gguf(GgufFile(path))
    config = checkpoint.config
    overrides.allow_only((), f"{path} holds an MTP head")
    if target:
        check_pair(checkpoint, target, config.stack.hidden_size)
    tables = dict.fromkeys((EMBEDDING, HEAD), (config.vocab_size or 1, config.stack.hidden_size))
    checkpoint.weights.check(config.shapes() | tables, optional=tables)
    return checkpoint


def describe(
    target: TargetConfig, overrides: Overrides, form: Form, make: Maker
) -> DrafterCheckpoint[MtpConfig]:
    """From the target's description alone, with weights in the format `form`."""
    _require_head(target)
    overrides.allow_only((), f"{target.source} holds an MTP head")
    config = _config(target.stack, target.vocab_size)
    weights = weights_in(form, target.source, config.shapes(), 1, make, folder.MTP_PREFIX)
    return DrafterCheckpoint(config, weights)


def _require_head(target: TargetConfig) -> None:
    if not target.has_mtp_head:
        raise PacelineError(
            f"{target.source} has no MTP head that Paceline runs: Qwen3-Next, Qwen3.5 and 3.6 have "
            "one, unless their export left it out. Use a copy with the head, give its mtp-*.gguf "
            "file as the drafter, or choose another drafter"
        )


def _config(target: Stack, vocab_size: int) -> MtpConfig:
    depth = len(target.layers)
    layers = [layer for layer in target.layers if isinstance(layer.mixer, Attention)]
    stack = target.model_copy(update={"layers": tuple(layers[-1:])})
    return MtpConfig(stack=stack, taps=(depth,), num_target_layers=depth, vocab_size=vocab_size)


def _one_layer(family: Family) -> Family:
    """The head's layer is stored as a model of one layer would store it."""
    alone = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return type(family)({**family.config, **alone}, family.source)


def _read_folder(path: Path) -> DrafterCheckpoint[MtpConfig]:
    target, family, weights = folder.read_tensors(path)

    def our_name(name: str) -> str | None:
        if name.startswith(folder.MTP_PREFIX):
            return translate(name.removeprefix(folder.MTP_PREFIX), _FOLDER_NAMES)
        return _TARGET_NORM if name == FINAL_NORM else None

    weights.rename(our_name)
    weights.spell = lambda name: folder.MTP_PREFIX + translate(name, inverse(_FOLDER_NAMES))
    _one_layer(family).convert_folder(weights)
    return DrafterCheckpoint(_config(target.stack, target.vocab_size), weights, "Hugging Face")


def _read_gguf(file: GgufFile) -> DrafterCheckpoint[MtpConfig]:
    target, family, weights = llamacpp.read_tensors(file)
    _require_head(target)
    if (count := file.require("nextn_predict_layers", int)) > 1:
        raise PacelineError(f"{file.path} has {count} MTP layers, and only one is supported")
    _keep_block(weights, len(target.stack.layers))
    if FINAL_NORM not in weights and _TARGET_NORM in weights:
        weights.stored[FINAL_NORM] = weights.stored[_TARGET_NORM]
    _one_layer(family).convert_gguf(weights)
    return DrafterCheckpoint(_config(target.stack, target.vocab_size), weights, "llama.cpp")


def _keep_block(weights: Weights, index: int) -> None:
    """Any copies of the target's embedding and head go too, so that the target's are shared."""
    layer, spell = f"layers.{index}.", weights.spell
    names = {f"blk.{index}.nextn.{theirs}": ours for theirs, ours in _GGUF_NAMES.items()}
    names[FINAL_NORM] = _TARGET_NORM

    def our_name(name: str) -> str | None:
        if name.startswith(layer):
            return name.replace(layer, "layers.0.")
        return translate(name, names) if name.startswith((f"blk.{index}.", FINAL_NORM)) else None

    weights.rename(our_name)
    weights.spell = lambda name: spell(translate(name, inverse(names)).replace("layers.0.", layer))
