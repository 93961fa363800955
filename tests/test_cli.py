import subprocess
import sys
from pathlib import Path

import pytest
import torch

import discreta

ROOT = Path(__file__).parents[1]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_help_and_version_do_not_import_torch():
    result = python("-X", "importtime", "-m", "discreta", "--help")
    assert "aquarius" in result.stdout
    assert "argparse" in result.stderr
    assert "torch" not in result.stderr
    assert python("-m", "discreta", "--version").stdout == f"discreta {discreta.__version__}\n"


def test_didicm_imports_neither_diffusers_nor_transformers():
    loaded = python("-c", "import sys, discreta.didicm; print(*sys.modules)").stdout.split()
    assert "torch" in loaded
    assert not {"diffusers", "transformers"} & set(loaded)


@pytest.mark.parametrize("script", sorted(ROOT.glob("scripts/*.py")), ids=lambda path: path.name)
def test_a_script_is_its_command(script):
    verb, model = script.stem.split("_")
    assert python(script, "--help").stdout.startswith(f"usage: discreta {model} {verb}")


@pytest.mark.parametrize("model", ["didicm", "aquarius"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "train.step=3"], "did you mean 'train.steps'"),
        (["train", "steps"], "key=value"),
        (["train", "--config", "nowhere.yaml"], "nowhere.yaml: no such config file"),
        (["train", "data.path=nowhere"], "nowhere: no such file or folder"),
        (["train", f"device=cuda:{torch.cuda.device_count()}"], "use the device auto or cpu"),
        (["eval", "nowhere"], "nowhere: no such file or folder"),
        (["eval", "."], "no model/"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_writes_nothing(cli, model, arguments, message):
    status, out, error = cli(model, *arguments)
    assert (status, out) == (2, "")
    assert message in error
    assert not list(Path().iterdir())


def test_sample_imports_no_package_that_only_training_and_evaluation_need(aquarius_run):
    code = (
        "import sys, discreta.cli as c; c.main(); print(*(k for k, v in sys.modules.items() if v))"
    )
    loaded = python("-c", code, "aquarius", "sample", aquarius_run, "a").stdout.split()
    assert Path("samples/000-a.png").exists()
    assert not {"matplotlib", "scipy", "sklearn", "timm", "torchvision"} & set(loaded)
