import os
from pathlib import Path

from discreta.files import replacing, write_text


def test_two_writers_of_one_file_both_succeed_and_the_last_one_wins():
    with replacing(path := Path("shard")) as first:
        first.write_text("the fir")
        write_text(path, "the second")
        with first.open("a") as file:
            file.write("st")
    assert path.read_text() == "the first"
    assert list(Path().iterdir()) == [path]


def test_what_a_killed_writer_left_long_ago_is_cleared():
    (left := Path(".shard.partial")).mkdir()
    os.utime(left, (0, 0))
    write_text(Path("shard"), "")
    assert not left.exists()
