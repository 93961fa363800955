"""CUDA's generators. They draw other numbers than the CPU's, and neither serves the other."""

import threading
import weakref

import torch

from simulated_cuda import graphs

_CpuGenerator = torch.Generator
_OTHER_NUMBERS = 0x5EED
_on_cuda = weakref.WeakSet()
_borrowing = threading.RLock()  # held while the CPU's generator has a device's state
_thread = threading.local()


class _AnyGenerator(type(_CpuGenerator)):
    def __call__(cls, device="cpu"):
        device = torch.device(device)
        return super().__call__(device) if device.type == "cuda" else _CpuGenerator(device)

    def __instancecheck__(cls, instance):
        return isinstance(instance, _CpuGenerator)


class Generator(_CpuGenerator, metaclass=_AnyGenerator):
    device = None

    def __new__(cls, device):
        return super().__new__(cls)

    def __init__(self, device):
        self.device = device
        self.manual_seed(super().initial_seed())
        _on_cuda.add(self)

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ _OTHER_NUMBERS)

    def initial_seed(self):
        return super().initial_seed() ^ _OTHER_NUMBERS


def _check(arguments, kind):
    """Return whether there is a generator among `arguments`. It must be of this kind."""
    given = [argument for argument in arguments if isinstance(argument, _CpuGenerator)]
    for generator in given:
        found = "cuda" if generator._cdata in {own._cdata for own in _on_cuda} else "cpu"
        if found != kind:
            raise RuntimeError(f"Expected a '{kind}' device type for generator but found '{found}'")
    return bool(given)


def drawing(kernel, device, arguments):
    """Return the CPU's `kernel`, drawing from the given generator or else from the device's."""
    is_given = _check(arguments, "cuda")
    if not is_given:
        graphs.check_default_generator(device)

    def draw(*arguments, **options):
        own, host = torch.cuda.default_generators[device.index], torch.default_generator
        with _borrowing:
            kept = host.get_state()
            host.set_state(own.get_state())
            _thread.is_device = True
            try:
                return kernel(*arguments, **options)
            finally:
                _thread.is_device = False
                if not is_given:
                    own.set_state(host.get_state())
                host.set_state(kept)

    return draw


def refuse_on_cpu(library, operator):
    """Make the CPU's kernel refuse CUDA's generators, if it takes a generator."""
    takes_one = any(argument.name == "generator" for argument in operator._schema.arguments)
    if takes_one and operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU):
        kernel = torch.library.get_kernel(operator, "CPU")

        def checked(keys, *arguments, **options):
            if not getattr(_thread, "is_device", False):
                _check((*arguments, *options.values()), "cpu")
            with _borrowing:
                return kernel.call_boxed(keys, *arguments, **options)

        library.impl(operator, checked, "CPU", with_keyset=True)


def install():
    torch.Generator = Generator
    devices = range(torch.cuda.device_count())
    torch.cuda.default_generators = tuple(Generator(f"cuda:{index}") for index in devices)
