"""Downloads, from a hub and from mirrors that know less than it does."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api
from safetensors.numpy import load_file, save

from paceline.config import Settings
from paceline.frontend.preflight import resolve_models
from paceline_workers.checkpoints import hub
from paceline_workers.checkpoints.drafters import is_drafter, open_drafter
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.errors import PacelineError
from tests.support import STEPWISE, TARGETS, tiny_target
from tests.workers.mock_hub import REPO, MockHub

FOLDER = Path(tiny_target().config.source)
TEXT = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
MODEL = {name: (FOLDER / name).read_bytes() for name in [*TEXT, "model.safetensors"]}
UNWANTED = dict.fromkeys(["own.py", "pytorch_model.bin", "consolidated.safetensors"], b"no")
MARKED = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "a" * 40}


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    server = MockHub()
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(hub, "_download", hub._download.__wrapped__)  # As if in a new process.
    yield server
    server.close()


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_fetched_and_then_found_offline(mirror, weights):
    mirror.files = {"adapter_config.json": b"{}", "adapter_model.gguf": b"no"}
    with pytest.raises(PacelineError, match=r"not a PEFT adapter.*adapter_model\.safetensors"):
        hub.locate_adapter(REPO)
    mirror.files = {"adapter_config.json": b"{}", weights: b"w"}
    mirror.commits = dict.fromkeys(mirror.files, "b" * 40)
    path = hub.locate_adapter(REPO)
    assert {path.name, hub.ADAPTER_CONFIG} == set(mirror.files)
    mirror.failures = {"config.json": (500, {})}
    assert hub.locate_adapter(REPO) == path


def sharded(index=True):
    tensors = load_file(FOLDER / "model.safetensors")
    homes = {name: f"model-{place % 2}.safetensors" for place, name in enumerate(tensors)}
    files = {name: MODEL[name] for name in TEXT}
    for file in set(homes.values()):
        files[file] = save({name: tensors[name] for name in tensors if homes[name] == file})
    if index:
        files["model.safetensors.index.json"] = json.dumps({"weight_map": homes}).encode()
    return files


@pytest.mark.parametrize("absent", [MARKED, (404, {}), (403, {})], ids=["hub", "404", "403"])
@pytest.mark.parametrize("files", [MODEL, sharded()], ids=["whole", "sharded"])
def test_from_an_empty_cache_a_warm_one_and_with_no_hub(mirror, monkeypatch, files, absent):
    mirror.files, mirror.absent = files | UNWANTED, absent
    folder = open_target(REPO).config.source
    assert open_target(REPO).config.source == folder
    assert sorted(mirror.sent) == sorted(files)
    mirror.close()
    assert open_target(REPO).config.source == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_target(REPO).config.source == hub.locate(REPO, weights=False) == folder


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize("files", [MODEL, sharded()], ids=["whole", "sharded"])
def test_the_weights_can_be_left(mirror, files, lists):
    mirror.files, mirror.lists = files, lists
    assert (hub.locate(REPO, weights=False) / "tokenizer.json").exists()
    assert not [name for name in mirror.sent if name.endswith(".safetensors")]


def test_optional_files_and_shards_with_no_index(mirror):
    optional = ["chat_template.jinja", "mask_embedding.pt", "dflash_aux_heads.pt"]
    mirror.files, mirror.lists = sharded(index=False) | {n: n.encode() for n in optional}, True
    assert {path.name for path in open_target(REPO).config.source.iterdir()} == set(mirror.files)


@pytest.mark.parametrize("drafter", [False, True])
def test_an_older_tokenizer_is_fetched_only_in_place_of_the_new(mirror, drafter):
    mirror.files = MODEL | {"vocab.json": b"{}", "merges.txt": b"a b"}
    assert not (hub.locate(REPO, drafter=drafter) / "vocab.json").exists()
    (hub.locate(REPO) / "tokenizer.json").unlink()
    del mirror.files["tokenizer.json"]
    assert (hub.locate(REPO, drafter=drafter) / "merges.txt").exists()


def test_a_cache_that_points_at_the_api_s_commit_is_mended(mirror, tmp_path):
    mirror.files = MODEL
    folder = hub.locate(REPO)
    (folder.parents[1] / "refs" / "main").write_text("f" * 40)
    assert hub.locate(REPO) == folder
    mirror.close()
    assert hub.locate(REPO) == folder


GATED = 403, {"X-Error-Code": "GatedRepo"}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"files": {}}, "did not supply it: .*404"),
        ({"failures": {"config.json": GATED}}, "did not supply it: .*403"),
        ({"failures": {"config.json": (503, {})}}, "did not supply it: .*503"),
        ({"failures": {"chat_template.jinja": (410, {})}}, "410.*chat_template.jinja"),
        ({"files": sharded(), "failures": {"model-1.safetensors": MARKED}}, "lacks the shard"),
        ({"failures": {"model.safetensors": MARKED}}, "gave no model.safetensors"),
        ({"files": {"README.md": b""}, "lists": True}, "no GGUF file, nor safetensors"),
        ({"commits": {"model.safetensors": "b" * 40}}, "changed while it was being fetched"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_names_its_cause(mirror, state, cause):
    vars(mirror).update({"files": MODEL} | state)
    with pytest.raises(PacelineError, match=cause):
        open_target(REPO)


def test_no_hub_and_no_cache(mirror, monkeypatch):
    mirror.close()
    with pytest.raises(PacelineError, match=r"did not supply it: .*refused"):
        hub.locate(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PacelineError, match=r"did not supply it: .*offline mode"):
        hub.locate(f"{REPO}:M.gguf")
    with pytest.raises(PacelineError, match="nor a hub id"):
        hub.locate("a/b/c")


GGUFS = ["M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "M.f16.gguf", "mmproj-F16.gguf"]
GGUFS += ["BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("quant", "indices"),
    [("Q4_K_M", [0]), ("UD-Q4_K_M", [1]), ("q4_k_xl", [2]), ("F16", [3]), ("BF16", [5, 6])],
)
def test_repo_and_quant_fetches_only_that_model(mirror, quant, indices):
    mirror.files, mirror.lists = MODEL | {name: name.encode() for name in GGUFS}, True
    path = hub.locate(f"{REPO}:{quant}")
    assert path.read_text() == GGUFS[indices[0]]
    assert sorted(mirror.sent) == [GGUFS[index] for index in indices]
    mirror.close()
    assert hub.locate(f"{REPO}:{quant}") == path


BESIDE = "m-Q8_0 mtp-m-Q8_0 dflash-m-Q8_0 mtp-m-Q4_0 m-Q6_K m-Q6_K-DSpark imatrix ._m-Q6_K"


@pytest.mark.parametrize(
    ("stems", "quant", "drafter", "chosen"),
    [
        (BESIDE, "Q8_0", False, "m-Q8_0"),
        (BESIDE, "m-Q8_0.gguf", False, "m-Q8_0"),
        (BESIDE, "m-Q8_0", True, "m-Q8_0"),
        (BESIDE, "q6_k", False, "m-Q6_K"),
        (BESIDE, "Q6_K", True, "m-Q6_K-DSpark"),
        (BESIDE, "Q4_0", True, "mtp-m-Q4_0"),
        (BESIDE, "dflash", True, "dflash-m-Q8_0"),
        (BESIDE, "dflash-m-Q8_0", False, "dflash-m-Q8_0"),
        ("m-F16 eagle3-m-F16 m.imatrix", "", False, "m-F16"),
        ("m-F16 eagle3-m-F16 m.imatrix", "", True, "eagle3-m-F16"),
        ("m-Q8_0 MTP/m-Q8_0", "Q8_0", False, "m-Q8_0"),
        ("m-MTP-Q8_0 mtp-m-MTP-Q8_0", "Q8_0", False, "m-MTP-Q8_0"),
        ("m-DFlash-Q8_0 m-DFlash-F16", "F16", True, "m-DFlash-F16"),
        ("m-Q8_0 m-IQ4_XS-imatrix", "IQ4_XS", False, "m-IQ4_XS-imatrix"),
        ("m-Q8_0 big-m-Q8_0", "m-Q8_0", False, "m-Q8_0"),
    ],
)
def test_a_model_and_its_drafters_side_by_side(mirror, stems, quant, drafter, chosen):
    mirror.files, mirror.lists = {f"{stem}.gguf": stem.encode() for stem in stems.split()}, True
    assert hub.locate(f"{REPO}:{quant}", drafter=drafter).read_text() == chosen
    assert mirror.sent == [f"{chosen}.gguf"]


def test_a_drafter_does_not_stand_in_for_its_model(tmp_path):
    for stem in BESIDE.split():
        (tmp_path / f"{stem}.gguf").touch()
    with pytest.raises(PacelineError, match=r"no GGUF files for Q4_0.*: m-Q6_K, m-Q8_0$"):
        hub.locate(f"{tmp_path}:Q4_0")
    with pytest.raises(PacelineError, match=r"2 GGUF files .*: dflash-m-Q8_0, mtp-m-Q8_0$"):
        hub.locate(f"{tmp_path}:Q8_0", drafter=True)


@pytest.mark.parametrize("weights", [False, True])
def test_a_repository_of_gguf_files_may_have_a_config_too(mirror, weights):
    mirror.files, mirror.lists = {"config.json": b"{}"} | dict.fromkeys(GGUFS, b"x"), True
    for quant in ("", ":Q4_K"):
        with pytest.raises(PacelineError, match=rf"Write {REPO}:END.*M-UD-Q4_K_XL"):
            hub.locate(REPO + quant, weights)
    mirror.files = {"config.json": b"{}", GGUFS[0]: b"x"}
    assert hub.locate(REPO, weights).name == GGUFS[0]


def test_with_no_listing_a_gguf_file_needs_its_whole_name(mirror):
    mirror.files = {path.name: path.read_bytes() for path in TARGETS.glob("llama/*.gguf")}
    with pytest.raises(PacelineError, match=r"no listing .*404.*WHOLE_NAME"):
        hub.locate(f"{REPO}:f32")
    with pytest.raises(PacelineError, match=r"has no other\.gguf"):
        hub.locate(f"{REPO}:other.gguf")
    source = open_target(f"{REPO}:{min(mirror.files)}").config.source
    assert hub.locate(f"{REPO}:f32") == source


def test_a_pickle_is_fetched_for_an_eagle3_drafter(mirror):
    names = ["config.json", "pytorch_model.bin"]
    mirror.files = {name: (STEPWISE / "eagle3_yuhuili" / name).read_bytes() for name in names}
    assert is_drafter(hub.locate(REPO))  # As `inspect` asks, which does not know yet.
    assert open_drafter(REPO, tiny_target().config).config.lineage == "eagle3"
    assert mirror.sent == names


@pytest.mark.parametrize("branch", ["v2", "refs/pr/3"])
def test_a_revision_is_fetched_in_place_of_main_and_found_again_offline(mirror, branch):
    mirror.files, mirror.branch, mirror.lists = sharded(index=False), branch, True
    models = resolve_models(Settings(model=REPO, revision=branch, drafter="lookup"))
    assert (models.name, models.target) == (REPO, f"{REPO}@{branch}")
    assert sorted(mirror.sent) == sorted(mirror.files)
    folder = hub.locate(models.target)
    with pytest.raises(PacelineError, match=f"{REPO} has no revision 'v1'"):
        hub.locate(f"{REPO}@v1")
    mirror.close()
    assert hub.locate(models.target) == folder


def test_a_revision_that_would_be_ignored_is_refused():
    for model, cause in ((str(FOLDER), "is on this machine"), (f"{REPO}@v1", "already names one")):
        with pytest.raises(PacelineError, match=cause):
            resolve_models(Settings(model=model, revision="v2"))
    drafter = Settings(speculative_config={"model": f"{REPO}:Q8_0", "revision": "v2"}).speculative
    assert drafter.drafter(None) == f"{REPO}@v2:Q8_0"
