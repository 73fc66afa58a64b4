"""vLLM's `--speculative-config`, in Paceline's terms. A key is honoured or refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from paceline_workers.checkpoints.repository import at_revision
from paceline_workers.requests import MAX_BUDGET

_BLOCKS = ("dflash", "dflash2", "dspark", "domino")
# For each method, the lineages that its model may have.
_METHODS: dict[str, tuple[str, ...]] = {
    "draft_model": ("small model",),
    "dflash": _BLOCKS,
    "dspark": _BLOCKS,
    "eagle3": ("eagle3",),
    "mtp": ("mtp",),
    "ngram": (),
    "suffix": (),
}
_ALIASES = {"ngram_gpu": "ngram", "[ngram]": "ngram", "qwen3_5_mtp": "mtp", "qwen3_next_mtp": "mtp"}
_PREFIXES = {"prompt_lookup_": "ngram", "suffix_decoding_": "suffix"}
_MAX_MATCH = 64

Revision = Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    method: str | None = None
    model: str | None = Field(None, min_length=1)
    revision: Revision | None = None
    num_speculative_tokens: int | None = Field(None, ge=1, le=MAX_BUDGET)
    prompt_lookup_min: int | None = Field(None, ge=1, le=_MAX_MATCH)
    prompt_lookup_max: int | None = Field(None, ge=1, le=_MAX_MATCH)
    suffix_decoding_max_tree_depth: int | None = Field(None, ge=1, le=_MAX_MATCH)
    suffix_decoding_corpus_tokens: int | None = Field(None, ge=0, le=2**26)
    suffix_decoding_max_cached_requests: Literal[0] | None = None
    """The store is bounded in tokens, so this can only turn it off."""
    draft_tensor_parallel_size: Literal[1] = 1
    rejection_sample_method: Literal["standard"] = "standard"

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, values: Any) -> Any:
        """Null is absent, and `model` may name a method that needs none."""
        if not isinstance(values, dict):
            raise ValueError("it must be a JSON object")
        values = {key: value for key, value in values.items() if value is not None}
        for key in {"method", "model"} & values.keys():
            values[key] = _ALIASES.get(str(values[key]), values[key])
        named = values.get("model")
        if named in ("ngram", "suffix", "mtp") and values.setdefault("method", named) == named:
            del values["model"]
        return values

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method not in (None, *_METHODS):
            raise ValueError(f"method {self.method!r} is not one of {', '.join(_METHODS)}")
        if self.method in ("ngram", "suffix") and self.model:
            raise ValueError(f"method {self.method} takes no model")
        if self.method not in ("ngram", "suffix", "mtp") and not self.model:
            raise ValueError("it needs a model, or the method ngram, suffix or mtp")
        if self.revision and not self.model:
            raise ValueError("revision needs a model")
        for prefix, method in _PREFIXES.items():
            for key in sorted(self.model_fields_set):
                if key.startswith(prefix) and self.method != method:
                    raise ValueError(f"{key} needs the method {method}")
        if (self.prompt_lookup_min or 1) > (self.prompt_lookup_max or _MAX_MATCH):
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return self

    def drafter(self, target: str | None) -> str:
        """As `--drafter` would name it."""
        if self.method == "mtp" and self.model in (None, target) and not self.revision:
            return "mtp"
        if self.model:
            return at_revision(self.model, self.revision)
        sizes = self.suffix_decoding_corpus_tokens, self.suffix_decoding_max_cached_requests
        remembers = self.method == "suffix" and 0 not in sizes
        return "lookup+replies" if remembers else "lookup"

    def allows(self, lineage: str) -> bool:
        return self.method is None or lineage in _METHODS[self.method]

    @property
    def source_options(self) -> dict[str, dict[str, int]]:
        shortest, depth = self.prompt_lookup_min, self.suffix_decoding_max_tree_depth
        options = {
            # As in vLLM, a lower bound that stands alone is also the upper one.
            "lookup": {
                "shortest": shortest,
                "longest": self.prompt_lookup_max or shortest or depth,
            },
            "replies": {"capacity": self.suffix_decoding_corpus_tokens, "longest": depth},
        }
        return {name: {k: v for k, v in its.items() if v} for name, its in options.items()}
