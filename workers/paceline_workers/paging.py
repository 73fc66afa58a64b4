"""Which cache pages are free."""

from paceline_kernels.layout import pages_for


class PagePool:
    """Hands out the most recently freed pages first, so that untouched memory stays untouched."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(reversed(range(total)))

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, pages: list[int], slots: int) -> bool:
        """Extend `pages` to hold `slots`. If too few are free, change nothing and return False."""
        missing = pages_for(slots) - len(pages)
        if missing > self.free:
            return False
        pages.extend(self._free.pop() for _ in range(missing))
        return True

    def release(self, pages: list[int]) -> None:
        self._free.extend(reversed(pages))
        pages.clear()
