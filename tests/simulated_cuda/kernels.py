"""Every CUDA kernel of torch, replaced by CUDA's checks and the CPU's arithmetic."""

import os
import warnings
from functools import partial
from numbers import Number

import torch

from simulated_cuda import generators, graphs
from simulated_cuda.memory import (
    allocation_of,
    device_storage,
    mapped,
    on_device,
    on_host,
    placement,
    tensors_in,
)
from simulated_cuda.stand_ins import STAND_INS

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_INDEXING = {"index", "_index_put_impl_"}
_TAKE_CPU_SCALARS = ("fill", "_foreach_", "where", "index", "_fused_")  # as pointwise ones do
_RETURN_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_owner = None  # the process that first used the device


class Kernel:
    def __init__(self, operator):
        self.operator = operator
        self.name = operator._schema.name.removeprefix("aten::")
        self.tags = set(operator.tags)
        self.writes = operator._schema.is_mutable
        self.takes_tensor = [
            isinstance(a.type, torch.TensorType) for a in operator._schema.arguments
        ]

    def __call__(self, *arguments, **options):
        _check_process()
        tensors = tensors_in((*arguments, *options.values()))
        device = self._device(arguments, options, tensors)
        if self._waits(arguments, options, tensors, device):
            graphs.wait_for_device(self.name)
        hosts = {id(tensor): on_host(tensor) if tensor.is_cuda else tensor for tensor in tensors}
        given = {id(hosts[id(tensor)]): tensor for tensor in tensors}
        arguments, options = mapped(lambda tensor: hosts[id(tensor)], (arguments, options))
        if "device" in options:
            options["device"] = torch.device("cpu")
        function = self._on_cpu(arguments)
        if torch.Tag.nondeterministic_seeded in self.tags:
            function = generators.drawing(function, device, (*arguments, *options.values()))
        work = partial(function, *arguments, **options)
        with (
            graphs.launch(work, device, tensors, self.writes) as launch,
            torch._C._DisableAutocast(),
        ):
            launch.results = work()
            for tensor in tensors if self.writes else ():
                if tensor.is_cuda and placement(tensor) != placement(hosts[id(tensor)]):
                    _resize_as(tensor, hosts[id(tensor)], launch)

            def returned(host):
                if id(host) in given:
                    return given[id(host)]
                return launch.made(on_device(host, device)) if device.type == "cuda" else host

            return mapped(returned, launch.results)

    def _on_cpu(self, arguments):
        slots = zip(self.takes_tensor, arguments, strict=False)
        if any(takes_tensor and isinstance(value, Number) for takes_tensor, value in slots):
            return self.operator.overloadpacket  # a number that torch had wrapped in a tensor
        return STAND_INS.get(self.operator, self.operator)

    def _device(self, arguments, options, tensors):
        """Return where the results lie, or refuse tensors that CUDA would not mix."""
        if (asked := options.get("device")) is not None:
            is_current = asked.type == "cuda" and asked.index is None
            return torch.device("cuda", torch.cuda.current_device()) if is_current else asked
        if self.name in _COPIES:
            return tensors[0].device
        if self.name in _INDEXING:  # indices may lie on the CPU
            indices = {id(index) for index in arguments[1] if index is not None and index.is_cpu}
            tensors = [tensors[0], *(t for t in tensors[1:] if id(t) not in indices)]
        devices = {tensor.device for tensor in tensors}
        if len(devices) > 1 and self._takes_cpu_scalars():
            written = tensors[0] if self.name.endswith("_") else options.get("out")
            devices = {t.device for t in tensors if t.is_cuda or t.ndim or t is written}
        if len(devices) > 1:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found "
                f"{' and '.join(sorted(map(str, devices)))} in {self.operator}"
            )
        return devices.pop()

    def _takes_cpu_scalars(self):
        is_pointwise = torch.Tag.pointwise in self.tags
        return is_pointwise or any(word in self.name for word in _TAKE_CPU_SCALARS)

    def _waits(self, arguments, options, tensors, device):
        """Return whether the host would wait for the device, or copy to it."""
        if self.name in _COPIES:
            return device.type == "cpu" or any(tensor.is_cpu for tensor in tensors)
        if self.name in _INDEXING:
            indices = tensors_in(arguments[1])
            return any(index.is_cpu or index.dtype == torch.bool for index in indices)
        return "output_size" not in options and not _RETURN_DATA.isdisjoint(self.tags)


def _check_process():
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


def _resize_as(tensor, host, launch):
    has_grown = allocation_of(tensor).size != host.untyped_storage().nbytes()
    storage = tensor.untyped_storage()
    if has_grown:
        storage = device_storage(host.untyped_storage(), tensor.device)
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *placement(host))
    if has_grown:
        launch.made(tensor)


def _operators():
    """Yield those with a CUDA kernel, and those that would reach the driver without one."""
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, own = name.partition("::")
        if namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            packet, _, overload = own.partition(".")
            yield getattr(getattr(aten, packet), overload or "default")
    yield from (aten.copy_.default, aten._to_copy.default, *STAND_INS)


def install():
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for operator in dict.fromkeys(_operators()):
            if operator.overloadpacket is aten.set_:  # touches no data
                _LIBRARY.impl(operator, partial(operator.redispatch, _CPU), "CUDA")
            elif not operator.is_view:
                _LIBRARY.impl(operator, Kernel(operator), "CUDA")
            generators.refuse_on_cpu(_LIBRARY, operator)
    clone = torch.UntypedStorage.clone  # which `deepcopy` calls, and which needs CUDA's allocator
    torch.UntypedStorage.clone = lambda storage: (
        device_storage(clone(storage.allocation.host), storage.device)
        if storage.is_cuda
        else clone(storage)
    )
