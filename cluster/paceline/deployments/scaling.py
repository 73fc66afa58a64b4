"""The autoscaling policy of every pool. Serve's controller loads this.

Each replica reports a load from its own signal, where 1 is all that it should take.
"""

import math
from typing import Any

from ray.serve.config import AutoscalingContext

LOAD = "load"
_AIM = 0.7  # Leaves room for the time that a new replica takes to start.


def by_load(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    loads = (context.aggregated_metrics or {}).get(LOAD, {})
    if not loads:
        return context.target_num_replicas, {}
    return max(1, math.ceil(sum(loads.values()) / _AIM)), {}
