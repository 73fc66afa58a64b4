"""The Router deployment."""

from paceline.deployments.replica import prepare
from paceline.router import router


class Router(router.Router):
    def __init__(self) -> None:
        prepare()
        super().__init__()
