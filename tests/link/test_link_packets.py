import json
import random
import shutil
import subprocess
import sys
import zlib

import pytest
from builders import FIXTURES, needs_raptorq
from matplotlib.figure import Figure

from workbench import InputError, WorkbenchWarning, link, plots, widgets
from workbench.cli import main
from workbench.link import chirp28, packet

RAPTORQ = pytest.param("raptorq", marks=needs_raptorq)
CHIRPS = FIXTURES / "capsule/packets_tokenizer"
CAPSULE = FIXTURES / "capsule/tokenizer-ref.capsule"
PAYLOAD = random.Random(0).randbytes(20_000)
GOLDEN_PAYLOAD = b"".join(b"%d," % (n * n) for n in range(2000))


def resealed(data):
    return data[:-3] + zlib.crc32(data[:-3]).to_bytes(4)[1:]


@pytest.mark.parametrize("code", ["xor", "rs", RAPTORQ])
def test_any_payload_at_any_packet_size_survives_what_its_parity_covers(code):
    rng = random.Random(1)
    for size in [0, 1, 230, 231, 232, *(rng.randrange(30_000) for _ in range(25))]:
        payload = rng.choice([bytes(size), b"\x80" * size, rng.randbytes(size)])
        packet_size = rng.choice([16, 51, 255, 1400])
        options = {"parity": 1} if code == "xor" else {"loss": 0.05}
        transfer = link.split(payload, code=code, packet_size=packet_size, **options)
        assert set(map(len, transfer)) == {packet_size}
        arrived = list(transfer)
        del arrived[rng.randrange(transfer.plan.data)]
        assert link.join(rng.sample(arrived, len(arrived))) == payload


@pytest.mark.parametrize("code", ["rs", RAPTORQ])
def test_a_rough_link_gives_the_exact_payload(code):
    transfer = link.split(PAYLOAD, code=code, packet_size=51, loss=0.25)
    rough = link.Loss(0.1), link.BitFlips(2e-4), link.Duplicates(0.2), link.Reorder()
    strays = [b"", b"x", transfer[3][:-1], transfer[4] + b"\n", *link.split(PAYLOAD[::-1])[:20]]
    assert link.join(strays + link.transmit(transfer, *rough)) == PAYLOAD


@pytest.mark.parametrize("code", ["xor", "rs", RAPTORQ])
def test_version_1_files_open_and_are_still_what_we_write(code):
    path = FIXTURES / f"packets/{code}.packets"
    assert link.receive(path) == GOLDEN_PAYLOAD
    written = link.split(GOLDEN_PAYLOAD, code=code, packet_size=51, parity=20)
    assert list(link.load(path)) == written[:100] + written[110:]


def test_one_packet_by_hand():
    (data,) = link.split(b"hi", packet_size=27, loss=0)
    digest = bytes.fromhex("8f434346648f6b96df89dda901c5176b")
    assert data == resealed(b"\x51" + digest[:2] + b"\0" + b"hi\x80\0" + digest + b"...")
    assert all(base**3 <= 256**size < (base + 1) ** 3 for size, base in packet.BASES.items())


def test_the_receiver_counts_down_and_says_what_it_lacks():
    transfer, receiver = link.split(PAYLOAD), link.Receiver()
    data = transfer.plan.data
    assert receiver.add(b"noise") is None
    assert [receiver.add(p) for p in transfer[:-data:-1]] == list(range(data - 1, 0, -1))
    assert receiver.add(transfer[-1]) == 1
    with pytest.raises(
        link.IncompleteTransfer, match=r"at least 1 more .*1 damaged.*1 repeated"
    ) as e:
        receiver.payload()
    assert (e.value.needed, receiver.add(transfer[0]), receiver.payload()) == (1, 0, PAYLOAD)


def test_every_flipped_bit_is_caught():
    data, receiver = link.split(PAYLOAD)[0], link.Receiver()
    for bit in range(8 * len(data)):
        assert receiver.add((int.from_bytes(data) ^ 1 << bit).to_bytes(len(data))) is None


@pytest.mark.parametrize("code", ["xor", "rs", RAPTORQ])
def test_damage_with_a_valid_checksum_never_gives_wrong_bytes(code):
    rng, packets, refused = (
        random.Random(2),
        link.split(PAYLOAD[:300], code=code, packet_size=51, parity=3)[1:],
        0,
    )
    for _ in range(1500):
        mutated, victim = list(packets), rng.randrange(len(packets))
        data = bytearray(mutated[victim])
        data[rng.randrange(rng.choice([5, 48]))] = rng.randrange(256)
        mutated[victim] = resealed(bytes(data))
        try:
            assert link.join(mutated) == PAYLOAD[:300]
        except InputError:
            refused += 1
    assert 100 < refused < 1400


def test_a_header_that_claims_gigabytes_costs_nothing_and_a_later_version_is_named():
    huge = packet.build(packet.Layout("xor", 15_000_000, 16_000_000, 215, 9), b"id", 0, bytes(200))
    assert link.Receiver().add(huge) == 14_999_999
    with pytest.raises(InputError, match="1 of format version 2"):
        link.join([resealed(b"\x99" + huge[1:])])


def test_a_complete_stranger_is_never_taken_for_the_transfer():
    mine, theirs = link.split(PAYLOAD), link.split(b"other")
    for packets in ([*theirs, *mine[:50]], [*theirs, *mine]):
        with pytest.raises(InputError, match=f"{mine.id}.*{theirs.id}.*name the transfer"):
            link.join(packets)
    assert link.join([*theirs, *mine], mine.id.upper()) == PAYLOAD


def test_sending_loads_neither_torch_nor_pandas():
    script = "import sys, workbench.link; assert not {'torch', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_chirp28_writes_the_original_bytes(tmp_path):
    assert main(["packets", "split", str(CAPSULE), str(tmp_path / "out"), "--chirp28"]) == 0
    ours, theirs = (
        {p.name: p.read_bytes() for p in d.iterdir()} for d in (tmp_path / "out", CHIRPS)
    )
    assert ours == theirs


def test_chirp28_repairs_any_one_loss_with_or_without_the_manifest():
    manifest = json.loads((CHIRPS / chirp28.MANIFEST).read_bytes())
    packets = [path.read_bytes() for path in CHIRPS.glob("*.bin")]
    for lost in range(28):
        arrived = packets[:lost] + packets[lost + 1 :]
        assert chirp28.join(arrived) == chirp28.join(arrived, manifest) == CAPSULE.read_bytes()
    with pytest.raises(link.IncompleteTransfer, match=r"needs 1 more.*general packets instead"):
        chirp28.join(packets[2:])
    with pytest.raises(InputError, match="do not match the manifest"):
        chirp28.join(packets, manifest | {"sha256": "0" * 64})


def test_chirp28_refuses_damage_and_what_does_not_fit():
    packets = chirp28.split(CAPSULE.read_bytes())
    for victim, offset in [(0, 10), (0, 200), (9, 3), (26, 254)]:
        data = bytearray(packets[victim])
        data[offset] ^= 4
        with pytest.raises(InputError, match="damaged"):
            chirp28.join([*packets[:victim], bytes(data), *packets[victim + 1 : 27]])
    with pytest.raises(InputError, match=r"holds 6,804 bytes, not 6,805; use the general"):
        chirp28.split(PAYLOAD[:6805])
    with pytest.warns(WorkbenchWarning, match="only with their manifest"):
        packets = chirp28.split(PAYLOAD[:6804])
    assert chirp28.join(packets[1:], chirp28.manifest(PAYLOAD[:6804])) == PAYLOAD[:6804]


def test_a_manifest_as_windows_saves_it_still_verifies(tmp_path):
    folder = shutil.copytree(CHIRPS, tmp_path / "in")
    text = json.dumps(json.loads((folder / chirp28.MANIFEST).read_text()), indent=1, sort_keys=True)
    (folder / chirp28.MANIFEST).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert link.receive(folder) == CAPSULE.read_bytes()


def test_the_commands_on_an_untidy_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(PAYLOAD)
    assert main(["packets", "split", "file", "air"]) == 0
    files = sorted((tmp_path / "air").glob("*.bin"))
    spare = len(files) - link.plan(len(PAYLOAD)).data
    for path in files[: spare - 1]:
        path.unlink()
    files[-1].write_bytes(files[-1].read_bytes()[:100])
    (tmp_path / "air/.DS_Store").write_bytes(bytes(100_000))
    (tmp_path / "air/folder.bin").mkdir()
    shutil.copy(CHIRPS / "packet_tokenizer_0.bin", "air")
    assert main(["packets", "join", "air", "out"]) == 0
    files[-2].unlink()
    assert main(["packets", "join", "air", "out"]) == 1
    assert "air: transfer" in (message := capsys.readouterr().err) and "at least 1 more" in message
    assert (tmp_path / "out").read_bytes() == PAYLOAD


def test_a_single_file_survives_being_cut_and_never_replaces_its_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(PAYLOAD)
    assert main(["packets", "split", "file", "file", "--single-file"]) == 1
    assert main(["packets", "split", "file", "air", "--single-file"]) == 0
    (tmp_path / "air").write_bytes((tmp_path / "air").read_bytes()[:-1000])
    assert link.receive("air") == PAYLOAD


def test_the_explorer_follows_clicks_and_shows_the_real_repair():
    explorer = widgets.PacketExplorer(code="xor", parity=2, lost=[4])
    explorer.controls["lost"].children[7].value = True
    assert explorer.table().query("repaired").packet.tolist() == [4, 7]
    explorer.controls["lost"].children[6].value = True
    assert explorer.table().query("repaired").packet.tolist() == [7]
    assert "needs at least 1 more" in explorer.figure().get_suptitle()
    explorer.controls["code"].value, explorer.controls["parity"].value = "rs", 3
    repaired = explorer.figure().axes[1].images[0].get_array()
    whole = widgets.PacketExplorer(lost=[]).figure().axes[0].images[0].get_array()
    assert (repaired == whole[:27]).all() and not repaired.mask.any()


def test_plots_draw_the_numbers():
    table = link.recovery_table(link.split(PAYLOAD[:2000], parity=1), [0.1, 0.3], trials=20)
    ax = plots.recovery(table, ax=Figure().subplots())
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(100 * table.theory[1])
    assert ax.lines[1].get_ydata().tolist() == (100 * table.simulated).tolist()
    time = link.airtime(5000)
    ax = plots.airtime({r"$\x$": time}, ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert [line.get_xdata()[0] for line in ax.lines] == [time.on_air, time.elapsed]


@pytest.mark.parametrize("again", [{}, {"packet_size": 51, "code": "xor", "parity": 1}])
def test_a_resend_in_another_layout_arrives(again):
    payload = bytes(range(250)) * 20
    partial, whole = link.split(payload, packet_size=51)[:100], link.split(payload, **again)
    stranger = link.split(bytes(20_000))[:60]
    assert link.join([*partial, *whole, *stranger]) == payload
    assert link.join([*whole, *partial]) == payload
    with pytest.raises(link.IncompleteTransfer, match="100 of another sending") as caught:
        link.join([*partial, *whole[: whole.plan.data - 1]])
    assert caught.value.needed == 1
