import json
import lzma
import math
import random
import shutil
import zlib
from dataclasses import replace

import pytest
from builders import FIXTURES
from family_builders import lone_sentencepiece
from tokenizer_builders import KINDS, files_of, trained

from workbench import InputError, tokenizer, widgets
from workbench.cli import main
from workbench.tokenizer import binary
from workbench.tokenizer.source import TokenTable
from workbench.tokenizer.v1 import container
from workbench.tokenizer.v1.rangecoder import Coder, FenwickTree, Numbers
from workbench.tokenizer.v1.table_coding import decode_table, encode_table

SOURCE = FIXTURES / "capsule/source"
GOLDEN = FIXTURES / "capsule-v1"


@pytest.fixture(scope="module")
def base():
    return tokenizer.read_files(SOURCE)


@pytest.fixture(scope="module")
def packed(base):
    return tokenizer.pack(base).data


def round_trip(files, **options):
    capsule = tokenizer.pack(files, **options)
    assert tokenizer.unpack(capsule.data, **options) == files
    return len(capsule.data)


def resealed(data):
    return data[:-4] + zlib.crc32(data[:-4]).to_bytes(4)


@pytest.mark.parametrize("seed", range(5))
def test_the_range_coder_round_trips_at_the_entropy(seed):
    rng = random.Random(seed)
    tables = [[rng.randrange(1, 1 << rng.randrange(1, 40)) for _ in range(5)] for _ in range(3000)]
    symbols = [rng.choice([4, *rng.choices(range(5), table)]) for table in tables]
    writer = Coder()
    for symbol, table in zip(symbols, tables, strict=True):
        writer.weighted(symbol, table)
    reader = Coder(data := writer.finish())
    assert [reader.weighted(None, table) for table in tables] == symbols
    ideal = sum(math.log2(sum(t) / t[s]) for s, t in zip(symbols, tables, strict=True))
    assert abs(8 * len(data) - ideal) <= 8


def test_numbers_and_running_sums():
    values, writer, model = [0, 1, -1, 2**64 - 1, 1 - 2**64, 300], Coder(), Numbers()
    assert [model.code(writer, value) for value in values] == values
    reader, model = Coder(writer.finish()), Numbers()
    assert [model.code(reader, None) for _ in values] == values
    weights = FenwickTree()
    for index in range(100):
        weights.append(index % 7)
        weights.add(index // 2, 1)
    for index, weight in enumerate(weights.of):
        assert weights.before(index) == (start := sum(weights.of[:index]))
        assert not weight or weights.find(start + weight - 1) == (index, start)


def test_any_table_round_trips():
    rng = random.Random(0)
    for _ in range(200):
        words = ["".join(rng.choices("ab#\ud800 ", k=rng.randrange(4))) for _ in range(30)]
        entries = sorted((rng.randrange(rng.choice([9, 2**32])), word) for word in set(words[:20]))
        merges = [tuple(rng.choices(words, k=2)) for _ in range(rng.choice([0, 1, 60]))]
        odd = [0.0, -0.0, -1.5, 1e-310, math.inf, -rng.random()]
        scores = [] if merges else rng.choices(odd, k=len(entries))
        table = TokenTable(entries, merges, scores, rng.choice(["", "#"]), rng.randbytes(3))
        assert decode_table(*encode_table(table)) == table


STYLES = {
    "as saved": lambda text: text,
    "compact": lambda text: json.dumps(json.loads(text), separators=(",", ":")),
    "sorted, tabs": lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True),
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n",
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_in_every_formatting_comes_back_and_beats_xz(kind, style):
    data = STYLES[style](trained(kind)).encode()
    assert round_trip({"tokenizer.json": data}) < 0.85 * len(lzma.compress(data))


ODD_MODELS = {
    "pairs and strings": {"merges": ["a b", ["a b", "c"], ["\n", "\n"], ["#", "#"], "# #"]},
    "two merges, one token": {
        "merges": ["a b", "b c", "ab c", "a bc", "a b"],
        "ignore_merges": True,
    },
    "not pairs": {"merges": ["a", [], ["a", 1], None, "a b c"], "future": {"x": [1.0, 1e400]}},
    "no merges": {"type": "WordLevel"},
    "empty": {"vocab": {}, "merges": []},
    "repeated pieces": {"vocab": [["a", 0], ["a", -1e-7], ["", -2.5]]},
}


@pytest.mark.parametrize("case", ODD_MODELS)
def test_odd_models_come_back(case):
    vocabulary = {"a": 7, "b": 0, "c": 7, "ab": 900, "abc": 3, "a b": 4, "\n": 5, "##": 6}
    round_trip(files_of({"vocab": vocabulary} | ODD_MODELS[case], unknown="field"))


def test_a_lone_sentencepiece_model_comes_back(tmp_path):
    lone_sentencepiece(tmp_path)
    round_trip(tokenizer.read_files(tmp_path))


def test_a_folder_brings_its_side_files_and_leaves_the_rest(tmp_path):
    folder = shutil.copytree(SOURCE, tmp_path / "in")
    (folder / "additional_chat_templates").mkdir()
    extras = ["chat_template.jinja", "additional_chat_templates/tools.jinja", "tokenizer.model"]
    for name in [*extras, "model.safetensors"]:
        (folder / name).write_bytes(b"{{ x }}\r\n\xff")
    assert main(["tokenizer", "pack", str(folder), str(tmp_path / "a.capsule")]) == 0
    assert main(["tokenizer", "unpack", str(tmp_path / "a.capsule"), str(tmp_path / "out")]) == 0
    (folder / "model.safetensors").unlink()
    before, after = (
        {p.relative_to(top): p.read_bytes() for p in top.rglob("*") if p.is_file()}
        for top in (folder, tmp_path / "out")
    )
    assert before == after and len(after) == 7
    assert main(["tokenizer", "pack", str(folder), str(folder / "vocab.json")]) == 1


def test_lone_files_cost_no_more_than_the_whole(packed):
    pair, lone = (tokenizer.read_files(SOURCE / name) for name in ("vocab.json", "tokenizer.json"))
    assert (list(pair), list(lone)) == (["merges.txt", "vocab.json"], ["tokenizer.json"])
    assert round_trip(pair) < round_trip(lone) < len(packed) < 2500


def changed_from(base):
    loaded = base.load()
    loaded.add_tokens(["<brand new>"])
    config = base["tokenizer_config.json"].replace(b"{", b'{"chat_template": "{{ x }}",', 1)
    return {"tokenizer.json": loaded.to_str().encode(), "tokenizer_config.json": config}


def test_a_delta_keeps_changes_and_needs_its_own_base(base):
    changed = changed_from(base)
    assert round_trip(changed, base=base) < 500 and round_trip(base, base=base) < 100
    capsule = tokenizer.pack(changed, base=SOURCE)
    assert tokenizer.unpack(capsule, base=SOURCE).load().token_to_id("<brand new>") == 1001
    with pytest.raises(InputError, match=f"give its base.*{base.sha256[:32]}"):
        tokenizer.unpack(capsule)
    with pytest.raises(InputError, match="is the wrong base"):
        tokenizer.unpack(capsule, base={**base, "merges.txt": base["merges.txt"] + b"\n"})
    round_trip({"tokenizer.json": trained("unigram").encode()}, base=base)


@pytest.mark.parametrize("name", json.loads((GOLDEN / "sha256.json").read_text()))
def test_version_1_capsules_open(name):
    files = tokenizer.unpack(GOLDEN / name, base=SOURCE if "delta" in name else None)
    assert files.sha256 == json.loads((GOLDEN / "sha256.json").read_text())[name]


def test_a_cut_or_flipped_capsule_is_refused(packed):
    for at in range(len(packed)):
        for bad in (packed[:at], packed[:at] + bytes([packed[at] ^ 16]) + packed[at + 1 :]):
            with pytest.raises(InputError):
                tokenizer.unpack(bad)
    with pytest.raises(InputError, match="version 2 is not supported"):
        tokenizer.unpack(packed[:4] + b"\2" + packed[5:])


def test_damage_under_a_valid_checksum_never_gives_wrong_files(base, packed):
    rng, refused = random.Random(0), 0
    for _ in range(200):
        data = bytearray(packed)
        data[rng.randrange(len(data) - 4)] ^= 1 << rng.randrange(8)
        try:
            assert tokenizer.unpack(resealed(bytes(data))) == base
        except InputError:
            refused += 1
    assert refused > 190


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "a\\..\\x", "C:x", ".git/config", ""])
def test_no_name_leaves_the_folder(name, packed):
    layout = binary.compress(
        b"\0\1" + binary.sized(name.encode()) + b"\1x\0", container._DICTIONARY
    )
    with pytest.raises(InputError, match="not a safe file name"):
        tokenizer.unpack(replace(container.Sections.read(packed), layout=layout).to_bytes())


def test_what_inflates_past_the_limit_is_refused(packed, monkeypatch):
    sections, deflater = container.Sections.read(packed), zlib.compressobj(1, wbits=-15)
    zeros = b"".join([*(deflater.compress(bytes(10**6)) for _ in range(257)), deflater.flush()])
    with monkeypatch.context() as patch:
        patch.setattr("workbench.tokenizer.v1.table_coding.check_size", lambda *_: None)
        doubling = [("a" * 2**n,) * 2 for n in range(27)]
        plain, numbers, merges = encode_table(TokenTable([(0, "a")], doubling))
    growing = replace(sections, spelled=binary.compress(plain, b""), numbers=numbers, merges=merges)
    for bomb in (replace(sections, layout=b"\0" + zeros), growing):
        with pytest.raises(InputError, match="limit of 256,000,000 bytes"):
            tokenizer.unpack(bomb.to_bytes())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": b'{"model": '}, "tokenizer.json: not valid JSON"),
        ({"tokenizer.json": "{}".encode("utf-16")}, "not UTF-8"),
        ({"config.json": b"{}"}, "config.json is not a tokenizer"),
        (files_of({"vocab": {"a": -1}}), "gives 'a' the id -1"),
        (files_of({"vocab": [["a"]]}), "Unigram vocabulary must hold"),
    ],
)
def test_what_is_no_tokenizer_is_refused(files, message):
    with pytest.raises(InputError, match=message):
        tokenizer.pack(files)


def test_packing_refuses_a_capsule_that_would_not_open(base, monkeypatch):
    monkeypatch.setattr(container.Patcher, "patch", lambda self, data: b"\1x\0")
    with pytest.raises(InputError, match="do not match their hash"):
        tokenizer.pack(base)


def test_the_explorers_bits_add_up_to_the_capsule(base):
    assert tokenizer.merge_table(base).bits.sum() / 8 == pytest.approx(
        tokenizer.pack(base).sizes["merges"], abs=1.2
    )
    explorer = widgets.CapsuleExplorer(base, merge=100)
    bars = explorer.figure().axes[1].patches
    assert [bar.get_width() for bar in bars] == explorer.table().bits.tolist()


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "base", "most"),
    [
        ("openai-community/gpt2", None, 142_000),
        ("HuggingFaceTB/SmolLM2-135M", None, 134_000),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M", 400),
        ("google-bert/bert-base-uncased", None, None),
        ("google-t5/t5-small", None, None),
    ],
)
def test_real_tokenizers_meet_their_targets(name, base, most):
    files = tokenizer.read_files(name)
    xz = len(lzma.compress(files["tokenizer.json"], preset=9 | lzma.PRESET_EXTREME))
    assert round_trip(files, base=base) <= (most or 0.8 * xz)
