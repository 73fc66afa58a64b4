"""The file of API keys."""

import hashlib
import logging

import pytest

from paceline.http.keys import UNRESTRICTED, Key, KeyRing, hashed
from paceline_workers.errors import PacelineError

SECRET = "sk-s3cret"
CLEAN = f"""# Teams
- name: search
  key: {SECRET}
  max_concurrent: 2
  tokens_per_minute: 1000
  priority: -1
- {{name: Équipe 2, key_sha256: {hashlib.sha256(b"other").hexdigest().upper()}}}
- {{name: 2024, key: 0123, shared_cache: true, max_concurrent: null}}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys.yaml").write_text(CLEAN)
    return tmp_path / "keys.yaml"


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("paceline"), "propagate", True)
    caplog.set_level(logging.INFO, "paceline")
    return caplog


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", " \r\n"])
def test_a_file_reads_the_same_however_it_was_saved(path, encoding, newline):
    path.write_bytes(CLEAN.replace("\n", newline).encode(encoding))
    ring = KeyRing("mine", str(path))
    assert [ring.find(["", each]) for each in (SECRET, "other", "0123", "mine", "83", "")] == [
        Key(name="search", max_concurrent=2, tokens_per_minute=1000, priority=-1),
        Key(name="Équipe 2"),
        Key(name="2024", shared_cache=True),
        UNRESTRICTED,
        None,
        None,
    ]
    assert ring.find([hashlib.sha256(b"other").hexdigest()]) is None


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "must be a list"),
        ("team: KEY", "must be a list"),
        ("- KEY", "line 1: an entry must have a name and a key"),
        ("- {KEY: a}", "line 1: the field is unknown"),
        ("- {name: a}", "one of key and key_sha256"),
        ("- {name: a, key: KEY, key_sha256: KEY}", "one of key and key_sha256"),
        ("- {name: a, key_sha256: KEY}", "key_sha256 must be 64 hexadecimal digits"),
        ("- {name: a, key: KEY x}", "key must be ASCII text without spaces"),
        ("- {name: a, key: [KEY]}", "key must be ASCII"),
        ("- {name: a, key: KEY, key: b}", "has key twice"),
        ('- {name: "a\\nb", key: KEY}', "name must be up to 64"),
        (
            "- {name: a, key: KEY}\n- {name: b, key: KEY}",
            "line 2: an earlier entry has the same key",
        ),
        (
            "- {name: a, key: KEY}\n- {name: a, key: b}",
            "line 2: an earlier entry has the same name",
        ),
        ("- name: a\n  key: KEY\n  max_concurrent: 0", "line 3: max_concurrent must be a whole"),
        ("- name: a\n  key: KEY\n  tokens_per_minute: 1,000", "line 3: tokens_per_minute must be"),
        ("- name: a\n  key: KEY\n  tokens_per_minute: 1.000", "line 3: tokens_per_minute must be"),
        ("- name: a\n  key: KEY\n  tokens_per_minute: " + "9" * 400, "line 3: tokens_per_minute"),
        ("- name: a\n\tkey: KEY", "line 2 is not valid YAML"),
        ("- name: a\n  key: *KEY", "line 2 is not valid YAML"),
        ("- {name: a, key: KEY\0}", "not YAML in UTF-8"),
        (r'- {name: a, key: "KEY\UFFFFFFFF"}', "not YAML in UTF-8"),
        ("#" * 2**20 + "KEY", "over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_without_quoting_the_file(path, text, complaint):
    path.write_text(text.replace("KEY", SECRET))
    with pytest.raises(PacelineError, match=complaint) as refusal:
        KeyRing(None, str(path))
    assert "s3cret" not in str(refusal.value)


def test_a_key_given_in_place_of_the_path_is_not_repeated():
    with pytest.raises(PacelineError, match="No such file") as refusal:
        KeyRing(None, SECRET)
    assert SECRET not in str(refusal.value)


def test_a_bad_edit_keeps_the_old_keys_and_says_so_once(path, log):
    ring = KeyRing(None, str(path))
    for edit in (lambda: path.write_text(f"- [{SECRET}"), path.unlink):
        log.clear()
        edit()
        for _ in range(4):
            ring.reread()
        assert ring.find([SECRET]).name == "search"
        assert set(log.messages) == {f"Keeping the old API keys: {ring.fault}"}
        assert len(set(map(id, log.records))) == 1
        assert SECRET not in log.text
    path.write_text("[]")
    for _ in range(2):
        ring.reread()
    assert (ring.fault, ring.find([SECRET]), ring.find([""])) == (None, None, None)


def test_a_file_that_is_half_written_is_not_used(path):
    ring = KeyRing(None, str(path))
    for text in ("- name: search\n  key: sk-", CLEAN):
        path.write_text(text)
        ring.reread()
        assert (ring.find(["sk-"]), ring.find([SECRET]).max_concurrent) == (None, 2)


def test_no_salt_leads_into_another_key_s_cache():
    a, b, shared = Key(name="a"), Key(name="b"), Key(name="c", shared_cache=True)
    theirs = {a.salt(""), a.salt("x")}
    guesses = ["", "a", "x", '["a", ""]', *theirs]
    assert len(theirs - {""}) == 2
    assert theirs.isdisjoint(
        key.salt(each) for key in (b, shared, UNRESTRICTED) for each in guesses
    )
    assert shared.salt("") == UNRESTRICTED.salt("") == ""
    assert shared.salt("x") == UNRESTRICTED.salt("x") != ""


def test_the_hashed_form_of_api_key_admits_the_key_and_is_not_one():
    passed = hashed(hashed(SECRET))
    assert passed == f"sha256:{hashlib.sha256(SECRET.encode()).hexdigest()}"
    ring = KeyRing(passed, None)
    assert ring.find([SECRET]) is UNRESTRICTED
    assert ring.find([passed, passed.removeprefix("sha256:")]) is None
