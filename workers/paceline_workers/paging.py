"""Who holds each cache page, and which prefix it is known by."""

from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import TypeAlias

from paceline_kernels.layout import pages_for
from paceline_workers.prefixes import has_routing_hash

Pages: TypeAlias = "array[int]"
"""A sequence's page table: an array, so that a layout takes it in one copy."""


def no_pages() -> Pages:
    return array("i")


class PagePool:
    """A page is free, or used by some sequences, or cached: unused, but holding a known prefix.

    The most recently freed pages go first, so that untouched memory stays untouched. Then cached
    ones give way, the least recently used first, and a prefix's end before its start.
    """

    def __init__(self, total: int, max_cached: int | None = None) -> None:
        self.total = total
        self.max_cached = total if max_cached is None else max_cached
        self.routing_hashes: dict[bytes, None] = {}
        """The keys held that the router should know of, the latest last."""
        self._free = list(reversed(range(total)))
        self._users = Counter[int]()
        self._cached: dict[int, None] = {}
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def used(self) -> int:
        return len(self._users)

    def known(self, keys: Sequence[bytes]) -> int:
        """How many of a prefix's leading pages are here."""
        return sum(1 for _ in takewhile(self._pages.__contains__, keys))

    def share(self, pages: Pages, keys: Sequence[bytes]) -> None:
        """Start `pages` with those of a known prefix. Being whole, they are never written again."""
        for key in keys:
            pages.append(page := self._pages[key])
            self._cached.pop(page, None)
            self._users[page] += 1
            if key in self.routing_hashes:
                self.routing_hashes[key] = self.routing_hashes.pop(key)

    def grow(self, pages: Pages, slots: int) -> bool:
        """Extend `pages` to hold `slots`. If there are too few, change nothing and return False."""
        missing = pages_for(slots) - len(pages)
        if missing > self.free + self.cached:
            return False
        for _ in range(missing):
            if not self._free:
                self._evict()
            pages.append(self._free.pop())
            self._users[pages[-1]] = 1
        return True

    def publish(self, pages: Sequence[int], keys: Sequence[bytes], indices: range) -> None:
        """Make pages known, once they are fully written."""
        for index in indices if self.max_cached else ():
            if (key := keys[index]) not in self._pages:
                self._pages[key], self._keys[pages[index]] = pages[index], key
                if has_routing_hash(index + 1):
                    self.routing_hashes[key] = None

    def trim(self, pages: Pages, slots: int) -> None:
        """Give back those that `slots` do not need."""
        self.release(pages[pages_for(slots) :])
        del pages[pages_for(slots) :]

    def release(self, pages: Pages) -> None:
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._keys:
                    self._cached[page] = None
                else:
                    self._free.append(page)
        del pages[:]
        while self.cached > self.max_cached:
            self._evict()

    def _evict(self) -> None:
        page = next(iter(self._cached))
        key = self._keys.pop(page)
        del self._cached[page], self._pages[key]
        self.routing_hashes.pop(key, None)
        self._free.append(page)
