"""What a change restarts, and in which order the new replicas start to serve."""

from dataclasses import fields, replace
from functools import cache

import pytest
from ray.serve._private.build_app import build_app
from ray.serve._private.config import DeploymentConfig

from paceline.app import bind
from paceline.config import Settings
from paceline.deployments.rollout import awaited, fit_of
from paceline.deployments.versions import unread
from paceline.frontend.preflight import resolve_models
from paceline.loading.engines import load_drafter, load_target
from paceline.loading.models import Models
from paceline.router.router import Fit, Replica
from tests.support import DSPARK, GOLDEN, TARGETS, TINY

BASE = {"model": TINY, "drafter": DSPARK}
DFLASH = str(GOLDEN / "drafters" / "zlab_dflash")
POOLS = {"Ingress", "Target", "Drafter"}


@cache
def versions(**changes):
    """As Serve's controller would get them."""
    settings, found = Settings(**BASE | changes), {}
    application = bind(settings, resolve_models(settings), None)
    built = build_app(application, name="paceline", make_deployment_handle=lambda *_: None)
    for each in built.deployments:
        config = each._deployment_config
        config.version = repr(changes)
        found[each.name] = DeploymentConfig.from_proto_bytes(config.to_proto_bytes()).version
    return found


@pytest.mark.parametrize(
    ("changes", "restarted"),
    [
        ({"drafter": f"{DSPARK}+lookup"}, {"Drafter"}),
        ({"drafter_quantization": "none"}, {"Drafter"}),
        ({"drafter": "lookup"}, {"Drafter", "Target"}),  # It has no taps.
        ({"max_queued_requests": 3}, {"Target"}),
        ({"dtype": "float32"}, {"Drafter", "Target"}),
        ({"served_model_name": "other"}, {"Ingress"}),
        ({"max_targets": 3}, set()),
        ({"model": f"{TINY}/../target"}, POOLS),
    ],
)
def test_a_change_restarts_only_what_it_touches(changes, restarted):
    assert {
        name for name, own in versions(**changes).items() if own != versions()[name]
    } == restarted


def test_a_colocated_drafter_restarts_its_target():
    old, new = (versions(placement="colocated", drafter=DSPARK + more) for more in ("", "+lookup"))
    assert {name for name in old if old[name] != new[name]} == {"Target"}


@pytest.mark.parametrize(("link", "restarted"), [("taps", set()), ("q8_0", {"Target"})])
def test_a_target_that_projects_goes_with_its_drafter(link, restarted):
    changes = [{"link_features": link, "drafter": each} for each in (DSPARK, DFLASH)]
    old, new = (versions(**each) for each in changes)
    assert {name for name in old if old[name] != new[name]} == {"Drafter", *restarted}
    pair = [Settings(**BASE | each) for each in changes]
    assert len({fit_of(each, resolve_models(each)) for each in pair}) == 1 + len(restarted)


@pytest.mark.parametrize("link", ["taps", "q8_0"])
@pytest.mark.parametrize(("pool", "load"), [("Target", load_target), ("Drafter", load_drafter)])
def test_an_engine_reads_nothing_that_would_not_restart_it(pool, load, link):
    read, values = set(), BASE | {"link_features": link}

    def watched(kind):
        def note(self, name):
            read.add(name)
            return kind.__getattribute__(self, name)

        return type("Watched", (kind,), {"__getattribute__": note})

    settings = Settings(**values)
    pair = watched(Settings)(**values), watched(Models)(**vars(resolve_models(settings)))
    read.clear()
    load(*pair)
    assert "dtype" in read
    assert read & unread(pool, settings) <= {"name"}  # Which is only for messages.


def test_every_listed_name_is_a_field():
    listed = set().union(*(unread(pool, Settings()) for pool in POOLS))
    assert listed <= {*Settings.model_fields, *(each.name for each in fields(Models))}


def test_what_fits_together():
    def differs(**changes):
        pair = Settings(**BASE), Settings(**BASE | changes)
        old, new = (fit_of(each, resolve_models(each)) for each in pair)
        return {part for part in Fit._fields if getattr(old, part) != getattr(new, part)}

    assert differs(drafter=f"{DSPARK}+lookup") == set()
    assert differs(drafter="lookup") == {"features"}
    assert differs(model=f"{TINY}/../target") == {"weights"}
    assert differs(model=str(TARGETS / "mixtral/hf"), drafter="lookup") == set(Fit._fields)


OLD = Fit("weights", "vocabulary", "features")
ROLES = ("target", "drafter", "ingress")


def order(new, loaded, old=ROLES):
    """Which of the loaded replicas start to serve, in waves, beside the old ones."""
    replicas = [Replica(role, "old", "node", 1, 0, fit=OLD) for role in old]
    waiting = [Replica(role, "new", "node", 2, 0, serving=False, fit=new) for role in loaded]
    waves = []
    while wave := [each for each in waiting if not awaited(each, replicas + waiting)]:
        waves.append({each.role for each in wave})
        replicas += [replace(each, serving=True) for each in wave]
        waiting = [each for each in waiting if each not in wave]
    return waves


def test_a_change_that_fits_waits_for_nothing():
    assert order(OLD, ["drafter"]) == [{"drafter"}]
    assert order(OLD._replace(features=""), ["target"]) == [{"target"}]


def test_with_nothing_to_replace_nothing_waits():
    assert [order(Fit("a", "b", "c"), [role], old=()) for role in ROLES] == [[{r}] for r in ROLES]


def test_new_taps_need_both_engines():
    new = OLD._replace(features="new")
    assert order(new, ["target", "drafter"]) == [{"target"}, {"drafter"}]
    assert order(new, ["target"]) == order(new, ["drafter"]) == []


def test_nothing_moves_to_weights_that_no_target_serves():
    new = OLD._replace(weights="new")
    assert order(new, ROLES) == [{"target"}, {"drafter", "ingress"}]
    assert order(new, ["drafter", "ingress"]) == []


@pytest.mark.parametrize("failed", ROLES)
def test_another_model_needs_every_pool(failed):
    assert order(Fit("a", "b", "c"), [role for role in ROLES if role != failed]) == []
