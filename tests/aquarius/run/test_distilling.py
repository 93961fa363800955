from pathlib import Path

import pytest
import torch
from support import aquarius_config, last_checkpoint, relative_error, seeded

from discreta import DiscretaError, aquarius
from discreta.aquarius import AquariusPipeline
from discreta.aquarius.run.workflow import fit

QUICK = ["device=cpu", "train.batch_size=4", "teacher.steps=4", "train.precision=bf16"]


def test_a_student_comes_nearer_its_teacher_in_one_pass_a_step_and_resumes_exactly(
    aquarius_run, cli
):
    def distill(out, steps):
        keys = [f"train.steps={steps}", "optimizer.decay_steps=24", "optimizer.warmup_steps=0"]
        assert (
            cli("aquarius", "distill", aquarius_run, "--out", out, "--steps", 2, *QUICK, *keys)[0]
            == 0
        )

    def draw(pipeline, **options):
        prompts = ["a photo of a 01"] * 8
        return pipeline(prompts, generator=seeded(7), output_type="latent", **options).images

    distill("whole", 24)
    distill("halves", 12)
    distill("halves", 24)
    assert aquarius.Config.load("whole/config.yaml").teacher.path == str(aquarius_run)
    whole, halves = (last_checkpoint(Path(run)).parts["model"] for run in ("whole", "halves"))
    assert all(torch.equal(whole[key], halves[key]) for key in whole)

    teacher, student = (
        AquariusPipeline.from_pretrained(r, "dense") for r in (aquarius_run, "whole")
    )
    wanted, batches = draw(teacher, num_inference_steps=4), []
    untaught = draw(teacher, num_inference_steps=2, solver="distilled", guidance_scale=1)
    student.unet.conv_in.register_forward_hook(lambda _, __, out: batches.append(len(out)))
    assert relative_error(draw(student), wanted) < 0.8 * relative_error(untaught, wanted)
    assert batches == [8, 8]
    with pytest.warns(UserWarning, match="distilled for 2 steps"):
        draw(student, num_inference_steps=3)
    status, _, error = cli("aquarius", "distill", "whole", "--out", "again", "--steps", 1)
    assert (status, "is a student itself" in error) == (2, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--steps", 5], "from 1 to 4 steps"),
        (["--steps", 2, "sampling.steps=3"], "distill sets sampling.steps itself"),
        (["--steps", 2, "text.max_tokens=5"], "text.max_tokens must be the teacher's"),
    ],
)
def test_a_student_that_cannot_be_is_refused_before_its_folder_is_made(
    aquarius_run, cli, words, message
):
    status, _, error = cli("aquarius", "distill", aquarius_run, "--out", "student", *words)
    assert (status, message in error, Path("student").exists()) == (2, True, False)


def test_a_teacher_s_keys_are_not_ignored_without_one(classes):
    with pytest.raises(DiscretaError, match=r"need teacher\.path"):
        aquarius.train(aquarius_config("run", classes, {"teacher.steps": 4}))


def test_a_dit_of_a_flow_is_distilled_and_never_resumed_as_a_unet(classes, cli):
    keys = {"model.family": "dit", "diffusion.schedule": "flow", "train.steps": 2}
    fit(aquarius_config("dit", classes, keys))
    with pytest.raises(DiscretaError, match=r"model\.family was dit"):
        fit(aquarius_config("dit", classes, keys | {"model.family": "unet"}))
    words = ["--steps", 2, *QUICK, "train.precision=fp32", "train.steps=1"]
    status, _, error = cli("aquarius", "distill", "dit", "--out", "student", *words)
    assert status == 0, error
    student = AquariusPipeline.from_pretrained("student", "dense")
    assert (student.settings.diffusion.schedule, student.settings.sampling.steps) == ("flow", 2)
    assert type(student.unet).__name__ == "PackedAquariusDiT"
