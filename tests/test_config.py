import importlib
import random
from pathlib import Path

import generate_config
import pytest

from discreta import DiscretaError, aquarius, didicm

RECIPES = sorted(Path(__file__).parents[1].glob("configs/*/*.yaml"))


def load(text, *overrides):
    Path("a.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return didicm.Config.load("a.yaml", overrides)


def test_values_are_read_by_the_type_of_their_key():
    config = load("\ufeffoptimizer:\r\n  lr: 5e-4\r\ntrain.steps: 1e3\noutput_dir: 007\naugment:\n")
    assert (config.optimizer.lr, config.train.steps, config.output_dir) == (5e-4, 1000, "007")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  step: 3", "a.yaml: unknown key 'train.step'; did you mean 'train.steps'"),
        ("lr: 3", "did you mean 'optimizer.lr'"),
        ("trian:\n  steps: 3", "did you mean 'train.steps'"),
        ("train:\n  steps: 3\n  steps: 4", "line 3: key 'train.steps' is given twice"),
        ("train:\n  steps: 3\ntrain.steps: 4", "'train.steps' is given twice"),
        ("train:\n  steps: true", "'train.steps' is 'true'"),
        ("data:\n  ratio: 1.5", "'data.ratio' is '1.5'"),
        ("optimizer:\n  lr: nan", "'optimizer.lr'"),
        ("train: 5", "'train' is a group of keys"),
        ("train: {steps: 1, epochs: 1}", "not both"),
        ("version: 99", "upgrade"),
        ("- a", "key: value"),
        ("a: [", "not valid YAML"),
        ("seed: 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_config_names_its_cause(text, message):
    with pytest.raises(DiscretaError, match=message):
        load(text)


def test_a_boolean_is_no_number_in_python_either():
    with pytest.raises(DiscretaError, match=r"train\.steps"):
        didicm.Config(train={"steps": True})


def test_steps_and_epochs_replace_each_other():
    assert load("train: {epochs: 3}", "train.steps=7").train.epochs is None
    assert load("train: {steps: 3}", "train.epochs=7").train.steps is None


def test_random_overrides_set_their_keys_alone_and_survive_yaml():
    chance = random.Random(0)
    for _ in range(50):
        values = {
            "seed": chance.randrange(2**32),
            "optimizer.lr": 10 ** chance.uniform(-9, 2),
            "augment.flip": chance.random() < 0.5,
            "optimizer.betas": [chance.random(), chance.random()],
            "data.path": chance.choice(["007", "a=b", "no", "1e3", "é: #x", "{a}", "~", "a b"]),
        }
        values = dict(chance.sample(sorted(values.items()), chance.randrange(6)))
        config = didicm.Config.load(None, [f"{key}={value}" for key, value in values.items()])
        expected = didicm.Config().model_dump(mode="json")
        for key, value in values.items():
            *section, name = key.split(".")
            (expected[section[0]] if section else expected)[name] = value
        assert config.model_dump(mode="json") == expected
        assert load(config.to_yaml()).model_dump(mode="json") == expected


def test_garbled_overrides_give_a_config_or_our_error():
    chance, refused = random.Random(1), 0
    pieces = ["train", "steps", ".", ".", "=", "=", "[", "]", "'", "1", "-", "null", "*", "seed"]
    for _ in range(500):
        try:
            didicm.Config.load(None, ["".join(chance.choices(pieces, k=chance.randrange(8)))])
        except DiscretaError:
            refused += 1
    assert 400 < refused <= 500


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_recipe_loads_by_its_name(path):
    if path.stem.startswith("study"):
        assert list(
            importlib.import_module(f"discreta.{path.parent.name}.run.study")
            .Study.load(path.stem)
            .cells()
        )
    else:
        kind = {"didicm": didicm, "aquarius": aquarius}[path.parent.name].Config
        assert kind.load(path.stem) == kind.load(path) != kind()


def test_the_manual_lists_the_keys_as_they_are():
    assert generate_config.PAGE.read_text() == generate_config.page(), "run generate_config.py"


@pytest.mark.parametrize(("package", "other"), [(didicm, aquarius), (aquarius, didicm)])
def test_train_takes_a_recipe_s_name_or_a_file_and_refuses_another_model_s_config(package, other):
    Path("mine.yaml").write_text("data.path: nowhere")
    for given, message in [
        ("mine.yaml", "nowhere: no such file"),
        ("finetuning", "the recipes are .*finetune"),
        (other.Config(), r"pass a \w+\.Config"),
    ]:
        with pytest.raises(DiscretaError, match=message):
            package.train(given)
