"""How often drafts are accepted, as seen lately."""

from dataclasses import dataclass

from paceline_workers.requests import Round

EXPECTED_ACCEPTANCE = 0.6
_PRIOR_TRIES = 6.0


@dataclass
class Acceptance:
    """Counts that fade with every round, plain ones too.

    So a request that stopped drafting drifts back to its prior, and tries again now and then.
    """

    fade: float
    hits: float = 0.0
    tries: float = 0.0

    def observe(self, verified: Round) -> None:
        self.hits = self.hits * self.fade + verified.accepted
        self.tries = self.tries * self.fade + verified.accepted + verified.missed

    def estimate(self, prior: float = EXPECTED_ACCEPTANCE) -> float:
        return (self.hits + prior * _PRIOR_TRIES) / (self.tries + _PRIOR_TRIES)
