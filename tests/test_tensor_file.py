import json
import sys
from pathlib import Path

import psutil
import pytest
import torch

from discreta.tensor_file import TensorFormat

FORMAT = TensorFormat("test")


def append_zeros(path, name, size):
    """Add a tensor that is a hole in the file, and so takes no room on the disk."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    data = content[start:]
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [len(data), len(data) + size]}
    header = json.dumps(json.loads(content[8:start]) | {name: entry}).encode().ljust(1024)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + data)
        file.truncate(file.tell() + size)


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_a_file_that_is_larger_than_the_memory_is_mapped_and_never_changed():
    tensors = {"a": torch.randn(3, 5).bfloat16(), "b": torch.tensor(7), "c": torch.empty(0, 2)}
    FORMAT.write(path := Path("file"), tensors, {"step": 3})
    append_zeros(path, "zeros", 2 * (psutil.virtual_memory().total + psutil.swap_memory().total))
    FORMAT.read(path, verify=False)[0]["a"].zero_()
    found, config = FORMAT.read(path, verify=False)
    assert config == FORMAT.peek(path) == {"step": 3}
    path.unlink()
    assert found.pop("zeros")[-1] == 0
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
