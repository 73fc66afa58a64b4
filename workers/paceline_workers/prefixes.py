"""Names for the prefixes of a token sequence, which every cache and the router agree on."""

import hashlib
from array import array
from collections.abc import Sequence

PAGE_TOKENS = 16  # The kernels' PAGE_SIZE, which cannot be imported without torch.


class PrefixKeys(list[bytes]):
    """Entry `i` names the first `i + 1` pages. At 128 bits, none can be made to collide."""

    def __init__(self, salt: str = "") -> None:
        self._root = hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=16).digest()

    @property
    def covered(self) -> int:
        return len(self) * PAGE_TOKENS

    def cover(self, tokens: Sequence[int]) -> "PrefixKeys":
        """Name the whole pages of the tokens that follow those covered."""
        for first in range(0, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
            page = array("I", tokens[first : first + PAGE_TOKENS]).tobytes()
            self.append(
                hashlib.blake2b((self[-1] if self else self._root) + page, digest_size=16).digest()
            )
        return self


def has_routing_hash(pages: int) -> bool:
    """Whether the router hears of a prefix this long. All of them would make reports too large."""
    return pages in (4, 8) or pages % 16 == 0


def routing_hashes(tokens: Sequence[int], salt: str) -> list[bytes]:
    keys = PrefixKeys(salt).cover(tokens[:-1])
    return [key for pages, key in enumerate(keys, start=1) if has_routing_hash(pages)]
