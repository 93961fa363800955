import json
from pathlib import Path

import pytest
import yaml

from discreta import aquarius, didicm
from discreta.errors import DiscretaError
from discreta.versions import Format, added, renamed

THREE = Format("test", [[added({"a.new": 1, "later.key": [2]})], [renamed({"a.new": "b.newer"})]])


def test_each_version_takes_the_steps_after_it_in_order():
    stored = {"a": {"kept": 0}}
    expected = {"a": {"kept": 0}, "b": {"newer": 1}, "later": {"key": [2]}}
    assert THREE.upgraded(stored, 1, "file") == expected
    assert stored == {"a": {"kept": 0}}
    assert THREE.upgraded({"a": {"new": 5}}, 2, "file") == {"a": {}, "b": {"newer": 5}}
    assert THREE.upgraded({"a": {"new": 5}}, 3, "file") == {"a": {"new": 5}}


@pytest.mark.parametrize(
    ("stored", "message"),
    [({"version": 4}, "upgrade"), ({"version": "x"}, "damaged"), ([], "not a test file")],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(stored, message):
    Path("file.json").write_text(json.dumps(stored))
    with pytest.raises(DiscretaError, match=f"file.json: .*{message}"):
        THREE.read_json(Path("file.json"))


@pytest.mark.parametrize("model", [didicm, aquarius])
def test_a_stored_config_keeps_its_meaning_and_a_typed_one_takes_the_defaults(model):
    stored = model.Config().model_dump(mode="json") | {"version": 1}
    del stored["data"]
    Path("stored.yaml").write_text(yaml.safe_dump(stored))
    Path("typed.yaml").write_text("version: 1\noptimizer: {lr: 0.1}")
    assert not model.Config.load("stored.yaml").data.find_copies
    assert model.Config.load("typed.yaml").data.find_copies
    assert model.Config.load("stored.yaml").version == model.Config().version == 2
