"""Whatever worked with a release still works."""

import pytest
import yaml

from tests.support import DATA
from tests.surface import breaks, signature, surface

ON_PURPOSE = {
    "b6a15c9": [
        f"{place}: the default was split and is auto"
        for place in (
            "python Settings fields placement",
            "commands serve --placement",
            "commands config --placement",
        )
    ]
    + ["routes POST /v1/responses request store: the default was False and is True"]
}


@pytest.fixture(scope="module")
def today():
    return surface()


@pytest.mark.parametrize("path", sorted(DATA.glob("surface/*.yaml")), ids=lambda path: path.stem)
def test_a_release_s_surface_is_kept(path, today):
    assert breaks(yaml.safe_load(path.read_text()), today) == ON_PURPOSE.get(path.stem, [])


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        (lambda a, b=1, new=0, *, c=2, other=0: None, None),
        (lambda a=0, b=1, c=2: None, None),
        (lambda a, b=1: None, "c: gone"),
        (lambda renamed, b=1, *, c=2: None, "a: gone"),
        (lambda a, new=0, b=1, *, c=2: None, "no longer starts with a, b"),
        (lambda a, *, b=1, c=2: None, "no longer starts with a, b"),
        (lambda a, b=3, *, c=2: None, "b: the default was 1 and is 3"),
        (lambda a, b=1, *, c=2, new: None, "now requires new"),
    ],
)
def test_a_signature_may_only_grow(changed, fault):
    found = breaks(signature(lambda a, b=1, *, c=2: None), signature(changed))
    assert any(fault in each for each in found) if fault else found == []


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ({"enum": ["a"]}, {"enum": ["b", "a"]}),
        ({"enum": ["a"]}, {}),
        ({"minimum": 1}, {"minimum": 0}),
        ({"type": "integer", "enum": [0]}, {"type": "integer", "minimum": -1, "maximum": 1}),
        ({"maxLength": 1}, {}),
        ({"pattern": "a"}, {}),
        ({"type": "integer"}, {"type": "number"}),
        ({"type": "integer"}, {"anyOf": [{"type": "null"}, {"type": "integer"}]}),
        ({"items": {"maximum": 1}}, {"items": {"maximum": 2}}),
        ({"properties": {}}, {"properties": {"a": {}}}),
    ],
)
def test_what_is_accepted_may_only_widen(narrow, wide):
    assert breaks(narrow, wide) == []
    assert len(breaks(wide, narrow)) == 1


def test_an_object_s_default_may_gain_only_a_new_field():
    old = {"properties": {"a": {}}, "default": {"a": 1}}
    grown = {"properties": {"a": {}, "b": {}}}
    assert breaks(old, grown | {"default": {"a": 1, "b": 2}}) == []
    assert breaks(old, grown | {"default": {"a": 0, "b": 2}})


def test_a_metric_keeps_its_labels():
    assert breaks({"labels": ["mode"]}, {"labels": ["kind"]})
