"""Codes to bytes and back. The first code of a byte is its lowest digit."""

import torch
from torch import Tensor

from discreta.aquarius.lowbit.quantizer import as_groups
from discreta.errors import DiscretaError


def pack_base3(codes: Tensor) -> Tensor:
    """Return codes in {-1, 0, 1} as 1-D uint8, five to a byte: 3⁵ = 243."""
    is_whole = not codes.is_floating_point() or bool((codes == codes.round()).all())
    if codes.numel() and not (is_whole and codes.min() >= -1 and codes.max() <= 1):
        raise DiscretaError("base-3 packing takes the codes -1, 0 and 1 alone")
    return _pack(codes + 1, base=3, per_byte=5)


def unpack_base3(packed: Tensor, count: int) -> Tensor:
    """Return the first `count` codes as 1-D int8."""
    if packed.numel() and int(packed.max()) > 242:
        raise DiscretaError("the packed codes are damaged: no base-3 byte is above 242")
    return _unpack(packed, count, values=(-1, 0, 1), per_byte=5)


def pack_signs(codes: Tensor) -> Tensor:
    """Return codes in {-1, 1} as 1-D uint8, eight to a byte, with a set bit for 1."""
    return _pack(codes > 0, base=2, per_byte=8)


def unpack_signs(packed: Tensor, count: int) -> Tensor:
    return _unpack(packed, count, values=(-1, 1), per_byte=8)


def unpack_base4(packed: Tensor, count: int) -> Tensor:
    """Return the codes of the original project's `b2` packing. A 2 among them is damage."""
    return _unpack(packed, count, values=(-1, 0, 1, 2), per_byte=4)


def _pack(digits: Tensor, base: int, per_byte: int) -> Tensor:
    columns = as_groups(digits.to(torch.uint8), per_byte).unbind(1)
    packed = torch.zeros_like(columns[0])
    for place, column in enumerate(columns):
        packed.add_(column, alpha=base**place)
    return packed


def _unpack(packed: Tensor, count: int, values: tuple[int, ...], per_byte: int) -> Tensor:
    if packed.dtype != torch.uint8 or not 0 <= count <= packed.numel() * per_byte:
        raise DiscretaError(f"{packed.numel():,} x {packed.dtype} cannot hold {count:,} codes")
    base = len(values)
    digits = torch.arange(256)[:, None] // base ** torch.arange(per_byte) % base
    table = torch.tensor(values, dtype=torch.int8)[digits].to(packed.device)
    return table.index_select(0, packed.reshape(-1).int()).view(-1)[:count]
