import errno
import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support import seeded
from torch import nn

from discreta import aquarius
from discreta.aquarius.diffusion.ddpm import Ddpm
from discreta.aquarius.diffusion.guidance import Guidance
from discreta.aquarius.diffusion.samplers import SAMPLERS
from discreta.aquarius.export.draw import Model
from discreta.aquarius.export.graphs import write_graph
from discreta.aquarius.export.steps import step_table
from discreta.aquarius.pipeline.stepping import SolverSteps
from discreta.aquarius.storage.model_file import ModelFile
from discreta.config import merge

PROMPT, OTHER = "a photo  of a 01", "a photo of a =A1"


def test_an_export_draws_dense_s_picture_from_packed_weights_and_without_torch(aquarius_run, cli):
    flags = ["--height", 12, "--steps", 4, "--solver", "dpmpp_2m_sde", "--guidance-scale", 9]
    shutil.copytree(aquarius_run / "model", "model")
    file = ModelFile.read(path := Path("model/unet.safetensors"))
    replace(file, pipeline=merge(file.pipeline, {"diffusion": {"clip": True}})).write(path)
    out = Path("my onnx")
    (out / ".contents.0123abcd.partial").mkdir(parents=True)  # after a kill
    status, printed, error = cli("aquarius", "export", "model", "--out", out, *flags)
    assert status == 0, error
    pipeline = aquarius.AquariusPipeline.from_pretrained("model", "dense", dtype=torch.float32)
    options = {"solver": "dpmpp_2m_sde", "guidance_scale": 9, "negative_prompt": OTHER}
    expected = pipeline(PROMPT, 12, 8, 4, generator=seeded(), output_type="np", **options).images[0]
    generator = seeded()

    def noise(shape):
        return torch.randn(shape, generator=generator).numpy()

    assert Model(out).draw(PROMPT, noise, OTHER) == pytest.approx(expected, abs=1e-3)
    onnx.checker.check_model(model := onnx.load(out / "unet.onnx"))
    codes = {t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.UINT8}
    stored = [key for key in pipeline.unet.file.tensors if key.endswith(".codes")]
    assert codes == {key.replace(".codes", ".weight.codes") for key in stored}
    assert {node.domain for node in model.graph.node} == {""}
    places = [sys.prefix, Path(aquarius.__file__).parent, Path.cwd(), aquarius_run]
    for item in out.iterdir():
        assert [place for place in places if str(place).encode() in item.read_bytes()] == []
    assert json.loads((out / "sampling.json").read_text())["version"] == 2
    with pytest.raises(ValueError, match="has 9 tokens, and this export takes 8"):
        Model(out).draw("a " * 9, noise)
    for absent in ("torch", "discreta"):  # the script's own folder comes first on the path
        (out / f"{absent}.py").write_text("raise ImportError")
    subprocess.run([sys.executable, *shlex.split(printed.partition("with: python")[2])], check=True)
    assert Image.open("picture.png").size == (8, 12)


def test_a_full_disk_is_a_clear_error_that_leaves_nothing(aquarius_run, cli, monkeypatch):
    def fill_the_disk(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("discreta.aquarius.export.folder.write_graph", fill_the_disk)
    status, _, error = cli("aquarius", "export", aquarius_run, "--out", "onnx")
    assert (status, Path("onnx").exists()) == (2, False)
    assert "onnx: cannot write: No space left" in error


def test_every_byte_gives_its_codes_exactly_though_groups_cross_rows_and_end_short():
    weights = {
        "conv": aquarius.quantize(torch.randn(5, 3, 3, 3), "ternary", 7),
        "ternary": aquarius.quantize(torch.randn(128, 160), "ternary", 128),
        "binary": aquarius.quantize(torch.randn(129, 300), "binary", 32),
        "under_a_group": aquarius.quantize(torch.randn(1, 3), "binary", 128),
        "zeros": aquarius.quantize(torch.zeros(2, 64), "ternary", 64),
    }
    weights["float32_scales"] = replace(weights["binary"], scales=torch.rand(1210))
    model = nn.ParameterDict({name: torch.randn(w.codes.shape) for name, w in weights.items()})
    low_bit = {name: lambda weight=weight: weight for name, weight in weights.items()}

    def times(model, x):
        return [x.sum() * model[name] for name in weights]

    write_graph(Path("g.onnx"), model, times, {"x": torch.ones(2)}, [*"abcdef"], low_bit)
    found = onnxruntime.InferenceSession("g.onnx").run(None, {"x": torch.ones(1).numpy()})
    for values, weight in zip(found, weights.values(), strict=True):
        assert torch.equal(torch.from_numpy(values), weight.dequantize())
    stored = {t.name: t.raw_data for t in onnx.load("g.onnx").graph.initializer}
    assert [len({*stored[f"{name}.codes"]}) for name in ("ternary", "binary")] == [243, 256]
    assert len(stored["ternary.codes"]) == 128 * 160 / 5


@pytest.mark.parametrize(("prediction", "clip"), [("x0", False), ("v", False), ("epsilon", True)])
@pytest.mark.parametrize("solver", list(SAMPLERS))
def test_the_table_takes_each_solver_s_steps(solver, prediction, clip):
    steps = SolverSteps(Ddpm(prediction=prediction, clip=clip), SAMPLERS[solver], 6)
    x = torch.randn(9)
    expected = steps.run(lambda x, step: (x + step).sin(), x, lambda x, _: x, seeded())
    estimates, generator = [], seeded()
    for step, row in enumerate(step_table(steps, Guidance(1))):
        clean = row["estimate"][0] * x + row["estimate"][1] * (x + step).sin()
        estimates.insert(0, clean.clamp(-1, 1) if clip else clean)
        x = row["latents"] * x + row["noise"] * torch.randn(9, generator=generator)
        x += sum(w * e for w, e in zip(row["estimates"], estimates, strict=False))
    torch.testing.assert_close(x, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--height", 7], "multiples of"),
        (["--solver", "x"], "unknown solver"),
        (["--out", "."], "exists"),
    ],
)
def test_a_bad_request_exits_2_and_writes_nothing(aquarius_run, cli, flags, message):
    Path("mine").touch()
    status, _, error = cli("aquarius", "export", aquarius_run, "--out", "onnx", *flags)
    assert (status, [path.name for path in Path().rglob("*") if path.is_file()]) == (2, ["mine"])
    assert message in error
