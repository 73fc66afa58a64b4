"""YAML files that people write."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from paceline_workers.errors import PacelineError

_MAX_BYTES = 2**20


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise PacelineError(f"a config file may have at most {_MAX_BYTES} bytes")
        return yaml.load(text, _Loader)
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}") from None
    except (PacelineError, yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise PacelineError(f"{path}: {error}") from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise PacelineError(f"line {key.start_mark.line + 1} gives {key.value!r} again")
        return super().construct_mapping(node, deep)
