import itertools
import json
import socket
import threading

import pytest
from builders import STEP35, TINY_LLAMA
from huggingface_hub import constants, snapshot_download
from mock_hub import REPO, MockHub, commit_of

from workbench import InputError, OfflineError, ggufio, models, tokenizer
from workbench.core import progress
from workbench.core.hub import INDEX, locate, locate_model

SHARDS = {"part[1].safetensors": b"one", "part2.safetensors": b"second"}
SHARDED = {
    "config.json": b"{}",
    INDEX: json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
    **SHARDS,
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda _: None)  # the client's pauses between tries
        server.revisions["main"] = dict(SHARDED)
        yield server
        server.shutdown()


def test_small_files_come_and_weights_are_those_of_the_index(hub):
    small = ["LICENSE", "README.md", "additional_chat_templates/tools.jinja", "config.json"]
    small += ["preprocessor_config.json", "tekken.json", "tokenizer.json"]
    unwanted = ["model.fp16.safetensors", "pytorch_model.bin", "training_args.bin", "huge.csv"]
    unwanted += ["onnx/config.json", "pytorch_model.bin.index.json", "state.pkl", "train.log"]
    hub.revisions["main"] |= {name: name.encode() for name in small + unwanted}
    hub.claimed_sizes = {"huge.csv": 10**8, "tokenizer.json": 3 * 10**7}
    locate_model(REPO)
    assert sorted(hub.fetched) == sorted([".gitattributes", INDEX, *small, *SHARDS])


def test_a_single_file_is_preferred_to_shards_and_opens(hub):
    hub.revisions["main"] |= {path.name: path.read_bytes() for path in TINY_LLAMA.iterdir()}
    assert tokenizer.read_files(REPO) == tokenizer.read_files(TINY_LLAMA)
    assert "model.safetensors" not in hub.fetched
    assert models.open_checkpoint(REPO).tensors == models.open_checkpoint(TINY_LLAMA).tensors
    assert not SHARDS.keys() & hub.fetched


def test_every_refusal_comes_before_a_weight(hub):
    def refuse(folder, nbytes):
        raise InputError(f"{nbytes} bytes of {(folder / 'config.json').read_text()}")

    with pytest.raises(InputError, match=r"9 bytes of \{\}"):
        locate_model(REPO, refuse)
    hub.revisions["large"], hub.claimed_sizes = SHARDED, {"part2.safetensors": 10**18}
    with pytest.raises(InputError, match=r"needs 1,000,000,000,000,000,003 bytes, but the disk"):
        locate_model(f"{REPO}@large")
    hub.revisions["gap"] = {k: v for k, v in SHARDED.items() if k != "part2.safetensors"}
    with pytest.raises(InputError, match=r"has no part2\.safetensors"):
        locate_model(f"{REPO}@gap")
    hub.revisions["old"] = {"config.json": b"{}", "pytorch_model.bin": b"pickle"}
    with pytest.raises(InputError, match="pickles are never loaded"):
        locate_model(f"{REPO}@old")
    assert set(hub.fetched) == {".gitattributes", "config.json", INDEX}


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7"])
def test_a_revision_is_its_own_model(hub, revision):
    hub.revisions[revision] = {"model.safetensors": b"older"}
    assert (locate(f"{REPO}@{revision}") / "model.safetensors").read_bytes() == b"older"
    with pytest.raises(InputError, match="no such revision"):
        locate(f"{REPO}@absent")
    with pytest.raises(InputError, match="no such model"):
        locate("someone/absent")


def test_a_gguf_inside_a_repository(hub):
    parts = {f"q4/m-0000{n}-of-00002.gguf": bytes([n]) for n in (1, 2)}
    hub.revisions["main"] = parts | {"q8.gguf": (STEP35 / "q8-mixed.gguf").read_bytes()}
    for name in (REPO, f"{REPO}/q9.gguf"):
        with pytest.raises(InputError, match=r"name one of its files.*00002\.gguf, q8\.gguf"):
            locate(name)
    assert ggufio.diff(locate(f"{REPO}@main/q8.gguf"), STEP35 / "q8-mixed.gguf").empty
    assert hub.fetched == [".gitattributes", "q8.gguf"]
    assert locate(f"{REPO}/q4/m-00002-of-00002.gguf").read_bytes() == b"\2"
    assert sorted(hub.fetched[2:]) == list(parts)


def test_a_file_missing_from_a_local_folder_is_not_sought_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / REPO).mkdir(parents=True)
    for name in (f"{REPO}/a.gguf", "out/a.gguf", "a.gguf"):
        with pytest.raises(InputError, match=r"gguf: no such file or folder$"):
            locate(name)


FAULTS = {429: r"so many requests \(429\)", 503: "error 503", "portal": "is not the hub"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_a_full_cache_outlasts_it(hub, fault):
    hub.fault = fault
    with pytest.raises(OfflineError, match=FAULTS[fault]):
        locate(REPO)
    hub.fault = None
    folder = locate(REPO)
    hub.fault = fault
    assert locate(REPO) == folder


def test_a_dropped_download_is_named_and_finishes_later(hub):
    hub.fault = "drop"
    with pytest.raises(OfflineError, match="keeps dropping"):
        locate(REPO)
    hub.fault = None
    assert (locate(REPO) / "part2.safetensors").read_bytes() == b"second"


def test_offline_the_cache_needs_the_weights_but_not_every_small_file(hub, monkeypatch):
    hub.revisions["main"]["trainer_state.json"] = b"{}"
    snapshot_download(REPO, allow_patterns=["config.json", INDEX, "part2*"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OfflineError, match=r"part\[1\]\.safetensors is not on this machine.*OFFLI"):
        locate(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    folder = snapshot_download(REPO, allow_patterns="part*")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(locate(REPO)) == folder


def test_the_cache_is_never_edited(hub):
    hub.revisions["main"] = {"m.gguf": (data := (STEP35 / "q8-mixed.gguf").read_bytes())}
    with pytest.raises(InputError, match="in the hub's cache"):
        ggufio.set_key(path := locate(f"{REPO}/m.gguf"), "general.name", "mine")
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (f"https://huggingface.co/{REPO}", ""),
        (f"https://huggingface.co/{REPO}/tree/main/?library=x", ""),
        (f"huggingface.co/{REPO}/blob/main/config.json", ""),
        (f"https://hf.co/{REPO}/resolve/main/q/m-Q4_K_M.gguf?download=true", "q/m-Q4_K_M.gguf"),
        (f"hf.co/{REPO}:q4_k_m", "q/m-Q4_K_M.gguf"),
        (f"{REPO}:F16", "m.F16.gguf"),
    ],
)
def test_an_address_or_a_type_names_a_model(hub, name, file):
    others = [
        "q/m-Q4_K_M.gguf",
        "q/m-UD-Q4_K_M.gguf",
        "m.F16.gguf",
        "m-BF16.gguf",
        "mmproj-F16.gguf",
    ]
    hub.revisions["main"] |= dict.fromkeys(others, b"GGUF")
    assert locate(name) == locate(REPO) / file
    with pytest.raises(InputError, match=r"no GGUF of type Q2_K; name one of its files"):
        locate(f"{REPO}:Q2_K")
    with pytest.raises(InputError, match="ollama show --modelfile llama3:8b"):
        locate("llama3:8b")


@pytest.mark.parametrize(("changed", "download"), [("README.md", 0), ("part2.safetensors", 3)])
def test_a_new_commit_costs_only_what_changed_and_leaves_the_cache_whole(
    hub, changed, download, monkeypatch
):
    def dry_run(_, nbytes):
        raise InputError(f"{nbytes} to download")

    folder = locate(REPO)
    hub.revisions["main"][changed] = b"new"
    monkeypatch.setattr("mock_hub.commit_of", lambda _: "b" * 40)
    with pytest.raises(InputError, match=f"^{download} to download"):
        locate_model(REPO, dry_run)
    for offline, commit in [(True, folder.name), (False, "b" * 40), (True, "b" * 40)]:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert locate(REPO).name == commit


def test_a_mirror_that_knows_of_a_newer_commit_gives_the_one_that_it_holds(hub, monkeypatch):
    hub.claimed_commit = commit_of("not mirrored yet")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        folder = locate_model(REPO)
        assert folder.name == commit_of("main")
        assert {name: (folder / name).read_bytes() for name in SHARDS} == SHARDS


def test_a_hub_that_never_answers_is_given_up(hub, monkeypatch):
    folder = locate(REPO)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        (hang_up := threading.Timer(20, silent.close)).start()
        assert locate(REPO) == folder
        with pytest.raises(OfflineError, match="the hub does not answer"):
            locate("someone/other")
        hang_up.cancel()


@pytest.mark.parametrize("slow", [False, True])
def test_a_download_leaves_no_bar_behind(hub, slow, monkeypatch):
    lines = {}
    monkeypatch.setattr(progress, "kernel", lambda: True)
    monkeypatch.setattr(progress._NotebookLine, "show", lambda self, s: lines.update({self: s}))
    monkeypatch.setattr("tqdm.std.time", itertools.count(step=slow).__next__)
    locate(REPO)
    assert bool(lines) == slow and not any(lines.values())
