"""`paceline plan`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paceline.commands.support.options import with_settings
from paceline.config import ENGINE_SETTINGS, FRONTEND_SETTINGS, Settings
from paceline.loading.models import local_gpus
from paceline.simulation.roofline import CARDS
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from paceline.loading.planning import Plan
    from paceline.simulation.advice import Choice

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
    gpu: Annotated[
        str | None, typer.Option(help=f"The kind of card: {', '.join(CARDS)}. It sets the memory.")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="Simulate so many at once, to choose a placement."),
    ] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=0, help="Of each. Default: 512.")] = None,
    output_tokens: Annotated[
        int | None, typer.Option(min=1, help="Of each. Default: 1024.")
    ] = None,
    acceptance: Annotated[
        float | None,
        typer.Option(help="The chance that the best next draft is right. Default: 0.8."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Say whether a model and its drafter fit given cards. Only their config.json is needed."""
    if gpu_memory is not None and not 0 < gpu_memory < 2**20:
        raise PacelineError(f"--gpu-memory is in GiB, as in 24, and cannot be {gpu_memory:g}")
    if (card := CARDS.get((gpu or "").upper())) is None and (gpu or requests):
        raise PacelineError(f"give the kind of card with --gpu, as one of {', '.join(CARDS)}")
    if acceptance is not None and not 0 < acceptance < 1:
        raise PacelineError(f"--acceptance must be between 0 and 1, and cannot be {acceptance:g}")
    load = {
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "acceptance": acceptance,
    }
    stated: dict[str, Any] = {name: value for name, value in load.items() if value is not None}
    if stated and not requests:
        raise PacelineError("--prompt-tokens, --output-tokens and --acceptance need --requests")
    from paceline.loading.described import describe_models
    from paceline.loading.planning import Setup
    from paceline.simulation.advice import Traffic, advise

    gpu_memory = gpu_memory or (card.gib if card else None)
    cards = [int(gpu_memory * 2**30)] if gpu_memory else local_gpus()
    gpus = gpus or max(len(cards), settings.targets * settings.tensor_parallel_size)
    memory = min(cards, default=_USUAL_CARD)
    setup = Setup(settings, describe_models(settings, weights), gpus, memory).as_served()
    made = setup.plan()
    choices = advise(setup, card, Traffic(requests, **stated)) if card and requests else []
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
        *(_placements(choices) if requests else ()),
    )
    message = "\n".join(lines)
    if as_json:
        others = {options: each.cache_tokens for options, each in remedies.items()}
        given = {"gpus": gpus, "gpu_memory_bytes": memory, "simulated": [*map(asdict, choices)]}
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


def _placements(choices: Sequence["Choice"]) -> Iterator[str]:
    if not choices:
        yield "With its drafter, no placement on these cards has room for such a request."
        return
    yield "Simulated, not measured, with the fastest first:"
    for each in choices:
        pools = f"--targets {each.targets}" + f" --drafters {each.drafters}" * (each.drafters > 0)
        yield f"{each.tokens_per_second:10,} tokens/s  --placement {each.placement} {pools}"


def _offer(made: "Plan") -> str:
    requests = f"{made.max_num_seqs} request{'s' * (made.max_num_seqs > 1)}"
    return f"{made.cache_tokens} tokens of cache, for {requests} of up to {made.max_model_len}"
