import subprocess
import sys

SCRIPT = """
import sys
from discreta.aquarius.lowbit.backend_table import CHOICES
assert "torch" not in sys.modules
assert "discreta.aquarius.storage.packed_model" in sys.modules  # where diffusers looks

import torch
from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit import backends

def network():
    return torch.nn.Sequential(torch.nn.Linear(128, 16))

aquarius.save_packed(aquarius.make_lowbit(network()), "model")
for backend in CHOICES:
    try:
        backends.choose(backend, "ternary", torch.device("cpu"), None)
    except DiscretaError:
        continue
    model = aquarius.load_packed("model", backend, into=network())
    model(torch.ones(2, 128))
aquarius.save_packed(model, "again")
print(*sys.modules)
"""


def test_packing_a_torch_module_imports_no_diffusers_and_no_diffusion_code(tmp_path):
    imported = set(subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path).split())
    assert b"discreta.aquarius.lowbit.backends.dense" in imported
    assert not imported & {b"diffusers", b"transformers", b"discreta.aquarius.diffusion"}
