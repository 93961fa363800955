import json
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support import relative_error, seeded
from torch import nn

from discreta import aquarius
from discreta.aquarius.diffusion.guidance import Guidance
from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.diffusion.samplers import SAMPLERS
from discreta.aquarius.export.draw import Model
from discreta.aquarius.export.graphs import write_graph
from discreta.aquarius.export.steps import step_table
from discreta.aquarius.pipeline.stepping import SolverSteps

PROMPT, OTHER = "a photo  of a 01", "a photo of a =A1"


def test_an_export_draws_dense_s_picture_from_4_bit_weights_and_without_torch(aquarius_run, cli):
    flags = ["--height", 12, "--steps", 4, "--solver", "dpmpp_2m_sde", "--guidance-scale", 2]
    assert cli("aquarius", "export", aquarius_run, "--out", "onnx", *flags)[0] == 0
    pipeline = aquarius.AquariusPipeline.from_pretrained(aquarius_run, "dense", dtype=torch.float32)
    options = {"solver": "dpmpp_2m_sde", "guidance_scale": 2, "negative_prompt": OTHER}
    expected = pipeline(PROMPT, 12, 8, 4, generator=seeded(), output_type="np", **options).images[0]
    generator = seeded()

    def noise(shape):
        return torch.randn(shape, generator=generator).numpy()

    assert Model(Path("onnx")).draw(PROMPT, noise, OTHER) == pytest.approx(expected, abs=1e-3)
    onnx.checker.check_model(model := onnx.load("onnx/unet.onnx"))
    codes = {t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.INT4}
    stored = [key for key in pipeline.unet.file.tensors if key.endswith(".codes")]
    assert codes == {key.replace(".codes", ".weight.codes") for key in stored}
    assert {node.domain for node in model.graph.node} == {""}
    assert b"site-packages" not in Path("onnx/unet.onnx").read_bytes()
    assert json.loads(Path("onnx/sampling.json").read_text())["version"] == 1
    for absent in ("torch", "discreta"):  # the script's own folder comes first on the path
        Path("onnx", f"{absent}.py").write_text("raise ImportError")
    subprocess.run([sys.executable, "onnx/draw.py", PROMPT, "drawn.png"], check=True)
    assert Image.open("drawn.png").size == (8, 12)


@pytest.mark.parametrize(("mode", "group_size"), [("ternary", 7), ("binary", 128)])
def test_codes_and_scales_are_exact_where_groups_cross_rows_and_end_short(mode, group_size):
    layer, x = nn.Conv2d(3, 5, 3), torch.randn(3, 3, 4, 4)
    weight = aquarius.quantize(layer.weight, mode, group_size)
    low_bit = {"weight": lambda: weight}
    write_graph(Path("g.onnx"), layer, lambda m, x: m(x), {"x": x[:2]}, ["y"], low_bit)
    (found,) = onnxruntime.InferenceSession("g.onnx").run(None, {"x": x.numpy()})
    expected = nn.functional.conv2d(x, weight.dequantize(), layer.bias)
    assert relative_error(torch.from_numpy(found), expected) < 1e-6


@pytest.mark.parametrize("prediction", ["x0", "v"])
@pytest.mark.parametrize("solver", list(SAMPLERS))
def test_the_table_takes_each_solver_s_steps(solver, prediction):
    steps, x = SolverSteps(Process(prediction=prediction), SAMPLERS[solver], 6), torch.randn(9)
    expected = steps.run(lambda x, step: (x + step).sin(), x, lambda x, _: x, seeded())
    estimates, generator = [], seeded()
    for step, row in enumerate(step_table(steps, Guidance(1))):
        estimates.insert(0, row["estimate"][0] * x + row["estimate"][1] * (x + step).sin())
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
