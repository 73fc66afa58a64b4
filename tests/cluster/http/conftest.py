import json
from functools import partial

import pytest

from tests.cluster.scripted import noting_prompts


@pytest.fixture
def prompts(server, tmp_path):
    """Gives the text of each prompt that has reached the engine."""
    path, decode = tmp_path / "prompts", server.frontend.tokenizer.decode
    with server.rigged(partial(noting_prompts, path)):
        yield lambda: [decode(json.loads(line)) for line in path.read_text().splitlines()]
