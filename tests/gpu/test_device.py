"""What the simulated device claims of CUDA. On a real GPU, the same tests check those claims."""

import copy
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import simulated_cuda
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.cuda
# A real GPU may be of no use to the process after one of these.
only_simulated = pytest.mark.skipif(not simulated_cuda.is_installed(), reason="harms a real GPU")


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device="cuda")


REFUSED = {
    "a sum with a CPU tensor": lambda: ones(2) + torch.ones(2),
    "a product with one": lambda: ones(2, 2) @ torch.ones(2, 2),
    "joining one": lambda: torch.cat([ones(2), torch.ones(2)]),
    "writing into a CPU scalar": lambda: torch.tensor(1.0).add_(ones()),
    "indexing a CPU tensor": lambda: torch.ones(2)[ones(1, dtype=torch.long)],
    "gathering with CPU indices": lambda: ones(2).gather(0, torch.tensor([0])),
    "a layer left on the CPU": lambda: nn.Conv2d(1, 1, 1)(ones(1, 1, 2, 2)),
    "numpy": lambda: ones(2).numpy(),
    "the CPU's generator": lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
    "its generator on the CPU": lambda: torch.randn(2, generator=torch.Generator("cuda")),
    "a product of integers": lambda: ones(2, 2, dtype=torch.long) @ ones(2, 2, dtype=torch.long),
    "a product of two types": lambda: ones(2, 2) @ ones(2, 2, dtype=torch.half),
    "a norm of two types": lambda: F.layer_norm(ones(2, dtype=torch.half), [2], ones(2)),
    "few rows of int8": lambda: torch._int_mm(*(ones(16, 16, dtype=torch.int8),) * 2),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_refuses(case):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|type|implemented|than 16"):
        REFUSED[case]()


def test_it_takes_the_cpu_s_scalars_and_indices():
    x = torch.arange(4, device="cuda") * torch.tensor(2)
    x[torch.tensor([0])] = 7
    assert x[torch.tensor([0, 3])].tolist() == [7, 6]


def test_views_share_memory_and_copies_do_not():
    layer = nn.Linear(2, 2, bias=False).cuda().requires_grad_(False)
    layer.weight.zero_()
    copies = [copy.deepcopy(layer).weight, layer.weight.cpu()]
    layer.weight.T[1].fill_(3)
    assert layer.weight.tolist() == [[0, 3], [0, 3]]
    assert [float(weight.sum()) for weight in copies] == [0, 0]


def test_autocast_follows_cuda_s_rules_and_not_the_cpu_s():
    with torch.autocast("cuda", torch.bfloat16):
        product = ones(2, 2) @ ones(2, 2)
        types = [x.dtype for x in (product, product.softmax(0), product.sum(), product.exp())]
    assert types == [torch.bfloat16, torch.float32, torch.float32, torch.float32]


def test_its_random_numbers_are_its_own():
    torch.manual_seed(3)
    first, state = F.dropout(ones(99)), torch.get_rng_state()
    torch.manual_seed(3)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, F.dropout(ones(99)))
    assert not torch.equal(torch.randn(9, device="cuda").cpu(), torch.randn(9))


def test_a_new_thread_differentiates_on_it():
    def gradient():
        x = ones(2).requires_grad_()
        (3 * x).sum().backward()
        return x.grad

    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(gradient).result()
    assert (found.tolist(), found.is_cuda) == ([3, 3], True)


def test_a_new_process_has_it_and_a_forked_one_cannot():
    code = "import torch; print(torch.ones(2, device='cuda').sum())"
    assert "tensor(2., device='cuda:0')" in subprocess.getoutput(f'{sys.executable} -c "{code}"')
    ones(1)
    forked = multiprocessing.get_context("fork").Process(target=ones, args=[1])
    forked.start()
    forked.join(60)
    assert forked.exitcode == 1


def test_a_capture_computes_nothing_and_a_replay_reads_addresses_and_runs_no_python():
    x, count, factor = ones(2), ones(1), 2
    (x * factor, ones(1).add_(1))  # loads the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x * factor
        count += 1
    assert count.item() == 1
    x.fill_(5)
    factor = 3
    graph.replay()
    assert (y.tolist(), count.item()) == ([10, 10], 2)


@only_simulated
@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.cuda.graph(torch.cuda.CUDAGraph()).__enter__(),
    ],
    ids=["item", "mask", "to the CPU", "from the CPU", "another capture"],
)
def test_a_capture_cannot_wait_for_the_device(wait):
    x = ones(2)
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(x)


@only_simulated
def test_a_replay_that_reads_freed_memory_raises():
    held = [ones(2)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        held.append(held[0] + 1)
    held.pop(0)
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


@only_simulated
def test_a_torch_that_it_does_not_fit_gets_a_reason(monkeypatch):
    assert simulated_cuda.obstacle() is None
    monkeypatch.delattr(torch._C, "_ensureCUDADeviceGuardSet")
    assert "is no torch._C._ensureCUDADeviceGuardSet" in simulated_cuda.obstacle()
