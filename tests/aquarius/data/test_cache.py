import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import aquarius_config, write_captioned

from discreta import DiscretaError
from discreta.aquarius.data import cache
from discreta.aquarius.encoders.seeded import write_seeded_encoder
from discreta.aquarius.run.workflow import fit


def test_the_cache_goes_on_after_an_interruption_and_states_its_size(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache, "SHARD_ROWS", 2)
    row, computed = np.dtype([("x", np.int64)]), []
    shards = cache.Shards.plan(tmp_path, "recipe", [bytes([i]) for i in range(5)], row)

    def compute(rows):
        computed.append(rows.start)
        if computed == [0, 2]:
            raise KeyboardInterrupt
        yield np.array([(10 * i,) for i in rows], row)

    with pytest.raises(KeyboardInterrupt):
        cache.fill(tmp_path, [(shards, compute)], private=True)
    cache.fill(tmp_path, [(shards, compute)], private=True)
    assert computed == [0, 2, 2, 4]
    assert shards[np.array([4, 0, 3])]["x"].tolist() == [40, 0, 30]
    assert "caching 2 of 3 shards: 0.0 MB" in capsys.readouterr().err

    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1}))
    with pytest.raises(DiscretaError, match="a larger disk"):
        cache.fill(tmp_path, [(cache.Shards.plan(tmp_path, "new", [b""], row), compute)], False)


def test_a_shared_cache_notices_every_kind_of_change(tmp_path, monkeypatch):
    monkeypatch.setattr("discreta.training.loop.Trainer.fit", lambda _: None)
    data, shards = write_captioned(tmp_path / "data", "txt"), set()
    write_seeded_encoder(Path("encoder"), ["a thing"], 0)

    def new_shards(keys=None):
        common = {"data.cache_dir": "cache", "text.encoder": "encoder"}
        fit(aquarius_config("run", data, {**common, **(keys or {})}))
        before = len(shards)
        shards.update(Path("cache").glob("*.npy"))
        return len(shards) - before

    assert (new_shards(), new_shards()) == (4, 0)
    status = (data / "p0.png").stat()
    (data / "p0.png").write_bytes((data / "p0.png").read_bytes())
    os.utime(data / "p0.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert new_shards() == 1
    (data / "p0.txt").write_text("another caption")
    assert new_shards() == 1
    assert new_shards({"data.image_size": 4}) == 2
    write_seeded_encoder(Path("encoder"), ["a thing"], 1)
    assert new_shards() == 2


def test_a_private_cache_drops_its_own_stale_shards_and_no_other_file(tmp_path):
    ours, theirs = tmp_path / f"v1-{'0' * 24}.npy", tmp_path / "v2-results.npy"
    ours.touch()
    theirs.touch()
    cache.fill(tmp_path, [], private=True)
    assert list(tmp_path.iterdir()) == [theirs]
