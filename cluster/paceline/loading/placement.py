"""How a cluster's GPUs are divided between targets and drafters."""

import math

from paceline.config import Settings
from paceline.loading.models import Models
from paceline_kernels.formats import Q8_0
from paceline_workers.errors import PacelineError

# Of a card that a drafter shares with targets. A block drafter is a few of a target's layers.
_DRAFTER_SHARE = 0.25
_VERDICTS = 4  # They hold three in four of the verdicts on a small model's chains.


def placed(settings: Settings, models: Models, gpus: int) -> Settings:
    """With what was left open decided: the placement, the link, and drafting ahead."""
    settings = settings.model_copy(update={"placement": _placement(settings, models, gpus)})
    link, ahead = _link_features(settings, models, gpus), _draft_ahead(settings, models, gpus)
    return settings.model_copy(update={"link_features": link, "draft_ahead": ahead})


def _placement(settings: Settings, models: Models, gpus: int) -> str:
    """Two processes on one card take turns, and copy features between them."""
    if settings.placement != "auto":
        return settings.placement
    if settings.learn:  # A replica of its own has room for whichever drafter is promoted.
        return "split"
    ranks = settings.targets * settings.tensor_parallel_size
    # Triton's interpreter stands in for a card, and a split drafter that slow would count as dead.
    gpus = gpus or int(settings.attention_backend == "triton")
    share_a_card = 0 < gpus <= ranks and models.draft_model and settings.target_gpus != 0
    return "colocated" if share_a_card and settings.may_colocate else "split"


def _link_features(settings: Settings, models: Models, gpus: int) -> str:
    """A CPU cannot fill a link, and with taps a new drafter need not restart the targets."""
    asked, width, obstacle = settings.link_features, models.projected_width, None
    if settings.placement == "colocated":
        obstacle = "a colocated drafter has no link"
    elif settings.learn:
        obstacle = "learn trains the projection, so it needs the taps"
    elif not width:
        obstacle = "only block drafters and EAGLE-3 have a projection"
    elif width % Q8_0.block and asked != "projected":
        obstacle = f"the drafter's width of {width} is not a multiple of {Q8_0.block}"
    if obstacle and settings.thin_link:
        raise PacelineError(f"link_features is {asked}, but {obstacle}")
    if asked != "auto":
        return asked
    on_gpus = gpus if settings.target_gpus is None else settings.target_gpus
    return "q8_0" if on_gpus and not obstacle and settings.dtype != "float32" else "taps"


def _draft_ahead(settings: Settings, models: Models, gpus: int) -> int | None:
    """On a device that it shares, it would take its time from a target."""
    small = models.draft_model and not (models.taps or settings.learn)
    if settings.draft_ahead and not small:
        raise PacelineError("draft_ahead needs a small model as the drafter, and no learn")
    if settings.draft_ahead is None and small and settings.drafter_replicas:
        return _VERDICTS if gpu_shares(settings, models, gpus)[1] >= 1 else None
    return settings.draft_ahead


def gpu_shares(settings: Settings, models: Models, gpus: int) -> tuple[float, float]:
    """The share of one GPU for each rank of a target and each drafter, such that all fit."""
    needs_gpu = models.draft_model or settings.learn
    if settings.drafter_gpus and not needs_gpu:
        raise PacelineError("drafter_gpus is set, but the lookup drafter uses no GPU")
    on_cpu = settings.drafter_gpus == 0 or not needs_gpu
    drafters = 0 if on_cpu else settings.drafter_replicas
    ranks = settings.targets * settings.tensor_parallel_size
    if gpus == 0:
        target = drafter = 0.0
    elif gpus > ranks or not drafters:
        target = 1 / math.ceil(ranks / gpus)
        drafter = 1 / math.ceil(drafters / (gpus - ranks)) if drafters else 0
    else:
        target = (1 - _DRAFTER_SHARE) / math.ceil(ranks / gpus)
        drafter = _DRAFTER_SHARE / drafters  # Ray may put them all on one card.
    target = _round_down(target) if settings.target_gpus is None else settings.target_gpus
    if settings.tensor_parallel_size > 1 and 0 < target <= 0.5:  # Two might land on one card.
        raise PacelineError(
            f"each of the {ranks} ranks needs a GPU of its own, and would get {target} of one: "
            "lower targets or tensor_parallel_size"
        )
    if settings.learn and target and not settings.drafter_replicas:
        raise PacelineError(
            "on a GPU, learn needs placement split: a target leaves no room for a later drafter"
        )
    return target, _round_down(drafter) if settings.drafter_gpus is None else settings.drafter_gpus


def check_gpus(
    settings: Settings, models: Models, gpus: int, sized: Settings | None = None
) -> None:
    """On a cluster that cannot grow, Serve would wait forever for more, or for a labelled node."""
    for name in ("target_nodes", "drafter_nodes", "ingress_nodes"):
        if getattr(settings, name):
            raise PacelineError(f"{name} needs a cluster with labelled nodes: give its --address")
    sized = placed(sized or settings, models, gpus)
    settings = settings.model_copy(update={"placement": sized.placement})
    target, drafter = gpu_shares(settings, models, gpus)
    targets = sized.max_targets or sized.targets
    drafters = sized.max_drafters or sized.drafter_replicas
    if target * targets * settings.tensor_parallel_size + drafter * drafters > gpus + 1e-6:
        raise PacelineError(
            f"{targets} targets at {target} GPUs and {drafters} drafters "
            f"at {drafter} do not fit on {gpus}: change target_gpus or drafter_gpus"
        )


def _round_down(share: float) -> float:
    return math.floor(share * 1000) / 1000
