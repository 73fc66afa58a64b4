"""The functions of `torch.cuda`, for a card that is not here. All of its streams are one."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

from tools.gpu_rehearse.clock import Clock


class Specs(NamedTuple):
    name: str
    gib: float
    processors: int
    shared_kib: int
    memory_mhz: int
    bus_bits: int


CARDS = {
    80: Specs("A100", 79.2, 108, 163, 1593, 5120),
    86: Specs("RTX 3090", 23.6, 82, 99, 9751, 384),
    90: Specs("H100", 79.2, 132, 227, 2619, 5120),
}


def _always(value: Any = None) -> Callable[..., Any]:
    return lambda *_, **__: value


def cuda_module(architecture: int, clock: Clock) -> dict[str, Any]:
    def wait(until: float | None = None) -> None:
        clock.stop()
        clock.wait(until)

    class Event:
        wait = _always()

        def __init__(self, *_: Any, **__: Any) -> None:
            self._at = 0.0

        def record(self, *_: Any) -> None:
            self._at = clock.free_at

        def query(self) -> bool:
            return clock.reached(self._at)

        def synchronize(self) -> None:
            wait(self._at)

    specs, (major, minor) = CARDS[architecture], divmod(architecture, 10)
    properties = SimpleNamespace(
        name=specs.name,
        major=major,
        minor=minor,
        total_memory=int(specs.gib * 2**30),
        multi_processor_count=specs.processors,
        memory_clock_rate=1000 * specs.memory_mhz,
        memory_bus_width=specs.bus_bits,
        shared_memory_per_block_optin=specs.shared_kib * 1024,
    )
    stream = SimpleNamespace(synchronize=wait, wait_stream=_always(), wait_event=_always())
    return {
        "is_available": _always(True),
        "device_count": _always(1),
        "get_device_properties": _always(properties),
        "get_device_capability": _always((major, minor)),
        "mem_get_info": _always((properties.total_memory,) * 2),
        "Event": Event,
        "synchronize": lambda *_: wait(),
        "stream": _always(nullcontext()),
        "current_device": _always(architecture),
        **dict.fromkeys(["memory_reserved", "max_memory_reserved"], _always(0)),
        **dict.fromkeys(["Stream", "current_stream"], _always(stream)),
        **dict.fromkeys(["set_device", "empty_cache", "graph_pool_handle"], _always()),
    }
