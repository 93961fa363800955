"""Write one of everything that a user stores, and what it gives, with a release's own code.

`python -m release.write_examples FOLDER` needs that release in `FOLDER/code`, and its `src/` first
on the path.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from release import interface, outputs
from release.cases import CLASSIFIERS, FILES, PIPELINES, RUNS, STOP, run_in, study_words
from release.example_data import write_data
from release.running import command

import discreta
from discreta import aquarius


def main(root):
    imported = Path(discreta.__file__)
    assert imported.is_relative_to(root / "code"), f"{imported} is not the released code"
    data = root / "data"
    write_data(data)
    for name, run in RUNS.items():
        command(*run.words(data), cwd=root / "stopped" / name, stop_after=STOP)
        end = None if run.finishes else run.end
        command(*run.words(data), cwd=root / "ended" / name, stop_after=end)
    command(*study_words(data), cwd=root / "study")
    _write_files(root)
    (root / "expected").mkdir()
    for name, values in _expectations(root):
        np.savez(root / "expected" / f"{name}.npz", **values)
    (root / "interface.json").write_text(json.dumps(interface.describe(root / "code")))


def _write_files(root):
    for name, (state, run, flags) in FILES.items():
        out = root / "files" / f"{name}.safetensors"
        command("aquarius", "pack", run_in(root / state / run), "--out", out, *flags)
    torch.manual_seed(0)
    unet = aquarius.build_unet(block_out_channels=(32, 64), cross_attention_dim=32)
    aquarius.save_packed(unet, root / "files" / "bare.safetensors")


def _expectations(root):
    for name in CLASSIFIERS:
        yield f"predict-{name}", outputs.predictions(run_in(root / "ended" / name), root / "data")
    yield "eval", outputs.evaluation(run_in(root / "ended" / "didicm-csv"))
    for name in PIPELINES:
        yield f"run-{name}", outputs.pictures(run_in(root / "ended" / name))
    for name in FILES:
        yield f"file-{name}", outputs.pictures(root / "files" / f"{name}.safetensors")
    yield "sample", outputs.sampled(root / "files" / "ternary.safetensors")
    yield "bare", outputs.denoised(root / "files" / "bare.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
