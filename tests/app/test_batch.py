"""`hopmix translate`, `predict` and `models`."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness import toys
from harness.serving import frames, psnr, saved, translate
from hopmix.app.cli.main import main


@pytest.fixture
def hopmix(server, tmp_path, monkeypatch, capsys):
    def run(line, url=("--url", server.url)):
        try:
            status = main([*line.split(), *url])
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


def write(*names):
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(saved(toys.photo(seed=[seed, len(name)])))


def tree(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("where", ["server", "in process"])
def test_a_folder_is_translated_past_its_bad_files(hopmix, http, models, where):
    write("in/a.jpg", "in/deep/b.png", "in/.hidden.png")
    Path("in/cut.png").write_bytes(Path("in/a.jpg").read_bytes()[:200])
    Path("in/gone.png").symlink_to("gone.png")
    Path("in/notes.txt").write_text("not an image")
    local = {"url": ["--model", str(models / "toy")]} if where == "in process" else {}
    status, printed = hopmix("translate in --out out --model toy --hops 2", **local)
    assert (status, printed.count("\n")) == (1, 3)
    for words in ("in/cut.png: the file is truncated", "in/gone.png", "2 failed", "2 written"):
        assert words in printed
    assert set(tree("out")) == {"a.png", "deep/b.png"}
    expected = frames(translate(http, Path("in/a.jpg").read_bytes(), model="toy", hops=2))[-1]
    with Image.open("out/a.png") as result:
        assert psnr(result, expected) > 45


def test_only_what_has_changed_is_done_again(hopmix):
    write("in/a.jpg", "in/b.jpg", "in/c.jpg")
    assert hopmix(line := "translate in --out in/out --model toy") == (0, "3 written to in/out\n")
    assert hopmix(line) == (0, "0 written to in/out, 3 already there\n")
    before = tree("in/out")
    Path("in/out/a.png").unlink()
    Path("in/b.jpg").write_bytes(saved(toys.photo(seed=9)))
    assert hopmix(line) == (0, "2 written to in/out, 1 already there\n")
    assert [name for name, data in tree("in/out").items() if data != before[name]] == ["b.png"]
    assert hopmix(f"{line} --hops 1") == (0, "3 written to in/out\n")
    assert tree("in/out").keys() == before.keys()


def test_no_input_or_strangers_file_is_replaced_and_no_result_is_shared(hopmix):
    write(
        "in/a.png",
        "in/a.jpg",
        "in/B.jpg",
        "other/a.png",
        "other/b.jpg",
        os.fsdecode(b"in/\xff.png"),
    )
    inputs = tree("in")
    assert hopmix(line := "translate in other in/a.png --out in --model toy")[0] == 0
    results = {name: data for name, data in tree("in").items() if inputs.get(name) != data}
    assert set(results) == {"B.png", "b-2.png", "a-2.png", "a-3.png", "a-4.png", "\udcff-2.png"}
    assert len(set(results.values())) == 6
    assert hopmix(line) == (0, "0 written to in, 6 already there\n")
    assert hopmix("translate in/B.jpg in/B.png --out in --model toy --hops 1")[0] == 0
    assert tree("in")["B.png"] == results["B.png"]  # a result, and then an input


def test_an_edited_result_is_left_alone_and_a_moved_input_is_known(hopmix):
    write("in/a.jpg", "in/b.jpg")
    Path("in/link.jpg").symlink_to("b.jpg")
    assert hopmix("translate in --out out --model toy") == (0, "3 written to out\n")
    Path("out/a.png").write_bytes(b"retouched")
    Path("in").rename("moved")
    assert (
        hopmix("translate moved --out out --model toy")[1] == "1 written to out, 2 already there\n"
    )
    assert hopmix("translate moved --out out --model toy --hops 1")[0] == 0
    assert set(tree("out")) == {"a.png", "a-2.png", "b.png", "link.png"}
    assert tree("out")["a.png"] == b"retouched"


def test_a_folder_of_frames_keeps_whatever_else_is_in_it(hopmix):
    write("in/tom.jpg", "in/tom/b.jpg")
    assert (
        hopmix((line := "translate in --out out --model toy --format frames --hops") + " 2")[0] == 0
    )
    Path("out/tom/notes.txt").write_text("mine")
    Path("out/tom/hop-02.png").unlink()
    assert hopmix(f"{line} 2")[1] == "1 written to out, 1 already there\n"
    assert hopmix(f"{line} 1")[0] == 0
    assert set(tree("out")) == {"tom/hop-01.png", "tom/notes.txt", "tom/b/hop-01.png"}


def test_formats_lie_side_by_side(hopmix):
    write("a.jpg")
    for format in ("frames", "gif", "last --encoding jpeg", "strip", "frames --hops 2"):
        assert hopmix(f"translate a.jpg --out out --model toy --format {format}")[0] == 0
    assert set(tree("out")) == {"a/hop-01.png", "a/hop-02.png", "a.gif", "a.jpg", "a.png"}


def test_predict_and_models(hopmix, http):
    np.save("room.npy", toys.room()["depth"] / 1000)
    assert hopmix("predict depth-to-seg room.npy --out seg")[0] == 0
    direct = http.post("/zero-pair/depth-to-seg", content=Path("room.npy").read_bytes())
    assert tree("seg") == {"room.png": direct.content}
    assert hopmix("predict seg-to-depth seg --out depth --format npy")[0] == 0
    assert np.load("depth/room.npy").shape == (64, 96)
    assert "day ↔ night" in hopmix("models")[1]
    assert "cat ↔ dog" in hopmix("models", url=[])[1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("translate a.jpg", "--out"),
        ("translate b.jpg --out out", "no file or folder b.jpg"),
        ("translate empty --out out", "no images in empty"),
        ("translate a.jpg --out a.jpg", "a.jpg"),
        ("translate a.jpg --out out --hops 0", "1 to 32"),
        ("translate a.jpg --out out --to horse", "cat or dog"),
        ("translate a.jpg --out out --model indoor", "mixmatch"),
        ("translate a.jpg --out out --device cpu", "its own"),
        ("predict depth a.jpg --out out", "depth-to-seg"),
        ("predict depth-to-sound a.jpg --out out", "rgb"),
    ],
)
def test_a_mistake_gets_one_line(hopmix, line, words):
    write("a.jpg")
    Path("empty").mkdir()
    status, printed = hopmix(line)
    assert (status > 0, printed.count("\n"), words in printed) == (True, 1, True), printed


def test_an_input_is_known_by_its_content(hopmix):
    def write_bmp(seed):
        toys.photo(seed=seed).save("a.bmp")
        os.utime("a.bmp", (1, 1))

    write_bmp(0)
    assert hopmix(line := "translate a.bmp --out out --model toy")[0] == 0
    first = tree("out")
    write_bmp(1)  # of the same name, size and time
    assert hopmix(line) == (0, "1 written to out\n")
    assert tree("out") != first
    os.utime("a.bmp")
    assert hopmix(line) == (0, "0 written to out, 1 already there\n")


def test_the_longest_names_get_results_of_their_own(hopmix):
    write(*(f"in/{'é' * 125}{end}.png" for end in "ab"), f"in/{'x' * 253}.j")
    assert hopmix(line := "translate in --out out --model toy") == (0, "3 written to out\n")
    assert hopmix(line) == (0, "0 written to out, 3 already there\n")
    assert len(set(tree("out").values())) == 3


def test_a_row_in_the_table_of_formats_reaches_the_client_and_the_command(hopmix):
    write("a.png")
    assert hopmix("translate a.png --out out --model toy --format zip")[0] == 0
    with zipfile.ZipFile("out/a.zip") as archive:
        assert archive.namelist() == ["hop-01.png", "hop-02.png", "hop-03.png"]
