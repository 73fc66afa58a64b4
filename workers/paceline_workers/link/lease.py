"""What a target needs to open a link. It travels through Serve, whose processes load no torch."""

from typing import NamedTuple


class Lease(NamedTuple):
    """Where a drafter listens, and the ticket that opens a connection to it."""

    host: str
    port: int
    ticket: str
