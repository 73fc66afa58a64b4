"""Where a drafter drafts ahead."""

import pytest
from pydantic import ValidationError

from paceline.config import Settings
from paceline.loading.described import describe_models
from paceline.loading.placement import placed
from paceline_workers.errors import PacelineError
from tests.support import DSPARK, TINY


def decided(gpus, **values):
    settings = Settings(**{"model": TINY, "drafter": TINY} | values)
    return placed(settings, describe_models(settings), gpus)


@pytest.mark.parametrize(
    ("values", "gpus", "expected"),
    [
        ({}, 2, 4),
        ({}, 1, None),
        ({}, 0, None),
        ({"drafters": 2}, 2, None),
        ({"drafter": DSPARK}, 2, None),
        ({"draft_ahead": 0}, 2, 0),
        ({"draft_ahead": 2}, 1, 2),
    ],
)
def test_by_default_only_a_small_model_with_its_own_gpu(values, gpus, expected):
    assert decided(gpus, **values).draft_ahead == expected


def test_it_is_refused_where_it_cannot_be_had():
    for drafter in (DSPARK, "lookup"):
        with pytest.raises(PacelineError, match="draft_ahead needs a small model"):
            decided(2, drafter=drafter, draft_ahead=4)
    with pytest.raises(ValidationError, match="draft_ahead is set, but"):
        decided(2, placement="colocated", draft_ahead=4)
