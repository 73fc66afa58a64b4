"""`paceline plan`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.commands.support.options import with_settings
from paceline.config import ENGINE_SETTINGS, FRONTEND_SETTINGS, Settings
from paceline.loading.models import local_gpus
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from paceline.loading.planning import Plan

_USUAL_CARD = 24 * 2**30
_TAKE_NO_MEMORY = (*FRONTEND_SETTINGS, "attention_backend", "cpu_threads")
_OPTIONS = [name for name in ENGINE_SETTINGS if name not in _TAKE_NO_MEMORY]


@with_settings(*_OPTIONS, "lora_modules", "placement", "targets", "drafters", "link_features")
def plan(
    settings: Settings,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="Default: this machine's, or one for each rank."),
    ] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(help="GiB on each card. Default: this machine's, or 24.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="The target's format, such as Q4_K_M. Default: its own.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Say whether a model and its drafter fit given cards. Only their config.json is needed."""
    if gpu_memory is not None and not 0 < gpu_memory < 2**20:
        raise PacelineError(f"--gpu-memory is in GiB, as in 24, and cannot be {gpu_memory:g}")
    from paceline.loading.described import describe_models
    from paceline.loading.planning import Setup

    cards = [int(gpu_memory * 2**30)] if gpu_memory else local_gpus()
    gpus = gpus or max(len(cards), settings.targets * settings.tensor_parallel_size)
    memory = min(cards, default=_USUAL_CARD)
    setup = Setup(settings, describe_models(settings, weights), gpus, memory).as_served()
    made = setup.plan()
    remedies = {} if made.fits else setup.remedies()
    where = f"{gpus} GPU{'s' * (gpus > 1)} of {memory / 2**30:.4g} GiB"
    types = ", ".join(
        held if held == stored else f"{stored} held as {held}"
        for stored, held in made.weight_types.items()
    )
    lines = (
        f"It {'fits' if made.fits else 'does not fit'} {where}, with {made.placement} placement.",
        f"The target's weights take {made.weight_bytes / 2**30:.2f} GiB ({types}).",
        *(_uses(made) if made.fits else _advice(made, remedies)),
    )
    message = "\n".join(lines)
    if as_json:
        others = {options: each.cache_tokens for options, each in remedies.items()}
        given = {"gpus": gpus, "gpu_memory_bytes": memory}
        print(json.dumps(asdict(made) | given | {"would_fit": others, "message": message}))
    else:
        print(message)


def _uses(made: "Plan") -> Iterator[str]:
    yield f"A target has {_offer(made)}, and graphs of up to {made.graph_rows} rows."
    for title, uses in (
        ("On its card, or the first of them:", made.card_bytes),
        ("In a drafter's replica:", made.drafter_card_bytes),
        ("In the host's memory:", {"features for the drafter": made.host_bytes}),
    ):
        if any(uses.values()):
            yield title
            yield from (f"{size / 2**30:8.2f} GiB  {use}" for use, size in uses.items())


def _advice(made: "Plan", remedies: Mapping[str, "Plan"]) -> Iterator[str]:
    yield f"{made.reason}."
    if not remedies:
        yield "Try more cards together with larger ones."
        return
    yield "It would fit with any one of these:"
    width = max(map(len, remedies))
    yield from (f"  {options:<{width}}  {_offer(each)}" for options, each in remedies.items())


def _offer(made: "Plan") -> str:
    requests = f"{made.max_num_seqs} request{'s' * (made.max_num_seqs > 1)}"
    return f"{made.cache_tokens} tokens of cache, for {requests} of up to {made.max_model_len}"
