"""Device tensors whose data lies in the host's memory."""

import torch

GARBAGE = 0xFF  # fills memory that nothing has written; in every float type it is not a number


class Allocation:
    """Lives for as long as a real device would keep its memory."""

    total = 0
    peak = 0

    def __init__(self, host):
        self.host = host
        self.size = host.nbytes()
        Allocation.total += self.size
        Allocation.peak = max(Allocation.peak, Allocation.total)

    def __del__(self):
        type(self).total -= self.size


def allocation_of(tensor):
    return tensor.untyped_storage().allocation


def device_storage(host, device):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.allocation = Allocation(host)
    return storage


def on_device(tensor, device):
    """Return a tensor on `device` that shares the data of a CPU tensor."""
    storage = device_storage(tensor.untyped_storage(), device)
    layout = {
        "dtype": tensor.dtype,
        "size": tensor.shape,
        "stride": tensor.stride(),
        "storage_offset": tensor.storage_offset(),
    }
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def on_host(tensor):
    """Return a CPU tensor that shares the data of a device tensor."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(allocation_of(tensor).host, *placement(tensor))


def placement(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def tensors_in(values):
    """Return the tensors among an operator's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def mapped(function, value):
    """Return `value` with `function` applied to its tensors."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, v) for v in value)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return value
