"""One message each way per step: what changed in each request, and a draft for those that ask."""

from typing import NamedTuple, Protocol

from pydantic import InstanceOf

from paceline_workers.link.futures import FutureTokens
from paceline_workers.link.wire import Rows


class Draft(NamedTuple):
    """A tree of guesses. Node 0 is the anchor and node `i` holds `tokens[i - 1]`.

    `parents` covers every node, with -1 for the anchor, and parents come before their children.
    """

    tokens: list[int]
    parents: list[int]


NO_DRAFT = Draft([], [-1])


class Ask(NamedTuple):
    branching: bool
    budget: int
    max_depth: int
    prices: tuple[float, ...]
    temperature: float
    seed: int
    """With the temperature, lets the drafter add the noise that the target will add."""
    expected: int = 0
    """The length of a chain that stays on the device, and so cannot be priced. 0 is in full."""
    rate: float = 0.0
    """The tokens that the target would make in a second of waiting. At 0, time is free."""


class Update(NamedTuple):
    """What the drafter has not yet been told about one request."""

    request_id: str
    tokens: list[int]
    """With an `ask`, these end at the anchor."""
    rows: int
    """Its next positions, and its rows of any features. With an `ask`, up to the anchor's."""
    ask: Ask | None
    reuse: int = 0
    """In a first update: take up to this many positions from the prefix cache, and say how many."""
    cache_salt: str = ""
    prediction: list[int] = []  # noqa: RUF012 - never changed
    """In a first update: a text that the output should resemble."""
    prompt_length: int = 0


class Finished(NamedTuple):
    """All that a request generated, whether or not it was drafted for."""

    tokens: list[int]
    cache_salt: str


class DraftRequest(NamedTuple):
    round: int
    released: list[str]
    """Requests to forget, before the updates are applied."""
    updates: list[Update]
    features: Rows | None = None
    """Each update's rows in turn. Bytes are rows of Q8_0."""
    futures: InstanceOf[FutureTokens] | None = None
    """Over a local link: where a chain's tokens may be left."""
    finished: list[Finished] = []  # noqa: RUF012 - never changed
    """Of the released requests, those that have ended."""


class DraftReply(NamedTuple):
    round: int
    drafts: dict[str, Draft]
    reused: dict[str, int] = {}  # noqa: RUF012 - never changed
    seconds: float = 0.0
    stepwise: bool = False
    """Whether each depth of a draft costs the drafter a pass."""
    resend: list[str] = []  # noqa: RUF012 - never changed
    """Requests that it had dropped for lack of room, and now has room for from their start."""
    shared: list[int] = []  # noqa: RUF012 - never changed
    """If those seconds went to other targets' drafts too, the requests in each pass."""


class Link(Protocol):
    """A target's end of its connection to one drafter. A broken link stays broken."""

    local: bool
    """Whether the drafter is in this process, so that tensors may stay on the device."""

    @property
    def alive(self) -> bool: ...

    def send(self, request: DraftRequest) -> None:
        """Never blocks on the network."""

    def receive(self, timeout: float) -> DraftReply | None:
        """The next well-formed reply, or None after `timeout` seconds or if the link breaks."""

    def close(self) -> None:
        """Break the link. The drafter forgets every request that came over it."""
