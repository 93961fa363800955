import os
import shutil
from pathlib import Path

import pytest

from discreta import DiscretaError
from discreta.files import filling, remove, replacing, write_new, write_text
from discreta.ownership import LEDGER


def test_two_writers_of_one_file_both_succeed_and_the_last_one_wins():
    with replacing(path := Path("shard")) as first:
        first.write_text("the fir")
        write_text(path, "the second")
        with first.open("a") as file:
            file.write("st")
    assert path.read_text() == "the first"
    assert sorted(Path().iterdir()) == [Path(LEDGER), path]


def test_what_a_killed_writer_left_long_ago_is_cleared():
    (left := Path(".shard.0123abcd.partial")).mkdir()
    os.utime(left, (0, 0))
    write_text(Path("shard"), "")
    assert not left.exists()


def test_a_file_is_replaced_in_a_moved_folder_but_not_once_the_user_has_edited_it():
    write_text(Path("first/table.csv"), "ours")
    path = Path(shutil.move("first", "moved"), "table.csv")
    write_text(path, "ours again")
    path.write_text("with notes")
    with pytest.raises(DiscretaError, match=r"table\.csv: not written by Discreta, or edited"):
        write_text(path, "ours")
    assert path.read_text() == "with notes"


def test_removing_a_folder_spares_the_user_s_files_and_links():
    for name in ("a/ours", "a/b/ours", "a/c/ours", "elsewhere/ours"):
        write_text(Path(name), "ours")
    Path("a/b/notes").write_text("mine")
    Path("a/link").symlink_to("../elsewhere")
    remove(Path("a"))
    left = {str(path) for path in Path("a").rglob("*") if path.name != LEDGER}
    assert left == {"a/b", "a/b/notes", "a/link"}
    assert Path("elsewhere/ours").exists()


def test_a_name_that_another_writer_takes_at_the_last_moment_is_left_to_it(monkeypatch):
    Path("0").write_text("theirs")
    monkeypatch.setattr(os.path, "lexists", lambda path: False)
    assert write_new(map(Path, "012"), b"ours") == Path("1")
    assert (Path("0").read_text(), Path("1").read_text()) == ("theirs", "ours")


def test_a_folder_is_filled_whole_or_not_at_all_and_a_killed_attempt_blocks_nothing():
    Path("out/.contents.12345678.partial").mkdir(parents=True)
    with pytest.raises(DiscretaError, match="out: cannot write"), filling(Path("out")) as scratch:
        (scratch / "half").touch()
        raise OSError(28, "No space left on device")
    with filling(Path("out")) as scratch:
        (scratch / "whole").touch()
    assert list(Path("out").iterdir()) == [Path("out/whole")]
