import pytest
import torch

from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit.packing import pack_signs, unpack_signs


def test_bytes_are_laid_out_as_documented():
    assert aquarius.pack_base3(torch.tensor([1, 0, -1, 1, 0, 1])).tolist() == [2 + 3 + 54 + 81, 2]
    assert pack_signs(torch.tensor([1, -1, 1, -1, -1, -1, -1, 1, 1])).tolist() == [133, 1]


def test_packing_keeps_every_code_at_any_length():
    for count in [*range(20), *torch.randint(5000, (30,)).tolist()]:
        codes = torch.randint(-1, 2, (count,), dtype=torch.int8)
        packed = aquarius.pack_base3(codes)
        assert len(packed) == -(-count // 5)
        assert torch.equal(aquarius.unpack_base3(packed, count), codes)
        assert torch.equal(unpack_signs(pack_signs(codes | 1), count), codes | 1)


def test_impossible_codes_and_bytes_are_refused():
    with pytest.raises(DiscretaError, match="-1, 0 and 1"):
        aquarius.pack_base3(torch.tensor([2]))
    with pytest.raises(DiscretaError, match="above 242"):
        aquarius.unpack_base3(torch.tensor([243], dtype=torch.uint8), 5)
    with pytest.raises(DiscretaError, match="cannot hold 6"):
        aquarius.unpack_base3(torch.tensor([1], dtype=torch.uint8), 6)
