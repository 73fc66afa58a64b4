import pytest

from paceline import PacelineError
from paceline.commands.support.prompts import read_prompts


def read(tmp_path, content, limit=None):
    (tmp_path / "p.jsonl").write_bytes(content)
    return [prompt.prompt for prompt in read_prompts(tmp_path / "p.jsonl", limit)]


@pytest.mark.parametrize(
    ("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", " \n\n"), ("", "\r")]
)
def test_files_as_people_save_them(tmp_path, start, end):
    text = start + end.join(['{"prompt": "café\u2028au lait"}', '{"prompt": "b", "id": 3}'])
    assert read(tmp_path, text.encode()) == ["café\u2028au lait", "b"]


def test_sets_take_turns(tmp_path):
    lines = [
        f'{{"set": "{text[0]}", "prompt": "{text}"}}' for text in ("a1", "a2", "a3", "b1", "b2")
    ]
    assert read(tmp_path, "\n".join(lines).encode(), limit=3) == ["a1", "b1", "a2"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no prompts"),
        (b'{"prompt": "a"}\n\n{"text": "b"}', "line 3: prompt: Field required"),
        (b'{"prompt": 7}', "line 1: prompt"),
        (b'{"prompt": "a", "answer": NaN}', "line 1: answer"),
        (b"hello", "line 1: Invalid JSON"),
        ('{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_refusals_name_the_line(tmp_path, content, cause):
    with pytest.raises(PacelineError, match=cause):
        read(tmp_path, content)
