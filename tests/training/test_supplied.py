import copy

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

from discreta import DiscretaError
from discreta.training.contents import identity_of
from discreta.training.supplied import Supplied
from discreta.training.world import World

CELL = """
import torch
from torch import nn

SCALE = 2
SETTINGS = {"power": 1, "epochs": 5}
SEEN, COUNTS, CALLS = [], {"calls": 0}, 0

def helper(x):
    return x + 1

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Dropout(0.1))
        self.gain = 1.5
        self.register_buffer("mean", torch.tensor([0.5]))
        self.last = lambda x: x.abs().clamp(min=1)

    @torch.no_grad()
    def forward(self, x):
        global CALLS
        CALLS += 1
        COUNTS["calls"] += 1
        SEEN.append(len(x))
        return self.last(helper(self.layers(x)) * SCALE * self.gain) ** SETTINGS["power"]
"""


def from_cell(text):
    exec(text, names := {"__name__": "__main__"})
    return names["Net"]()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("nn.ReLU", "nn.Tanh"),
        ("Dropout(0.1)", "Dropout(0.2)"),
        ("* SCALE", "/ SCALE"),
        ("SCALE = 2", "SCALE = 3"),
        ('"power": 1', '"power": 2'),
        ("x + 1", "x + 2"),
        ("gain = 1.5", "gain = 2.5"),
        ("[0.5]", "[0.4]"),
        ("x.abs()", "x.exp()"),
        ("min=", "max="),
    ],
)
def test_an_edit_to_a_notebook_s_cell_makes_another_network(old, new):
    assert identity_of(from_cell(CELL), is_network=True) != identity_of(
        from_cell(CELL.replace(old, new)), is_network=True
    )


def test_comments_weights_use_and_unread_settings_leave_it_the_same_network():
    edited = CELL.replace("def helper(x):", '\n# Why.\ndef helper(x):\n    "Add one."')
    used = from_cell(edited.replace('"epochs": 5', '"epochs": 9')).eval()
    used(torch.ones(1, 3))
    assert identity_of(used, is_network=True) == identity_of(from_cell(CELL), is_network=True)


def layers():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.Embedding(5, 4),
        nn.Linear(1, 1),
        nn.MultiheadAttention(8, 2),
    )


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters())


@pytest.mark.parametrize("source", [layers, lambda: layers], ids=["a module", "its builder"])
def test_the_seed_alone_decides_fresh_weights(source):
    first, *others = (flat(Supplied.of("network", source(), 0).module) for _ in range(10))
    assert all(torch.equal(first, other) for other in others)
    assert not torch.equal(first, flat(Supplied.of("network", source(), 1).module))


def trained(layer):
    optimizer = torch.optim.SGD(layer.parameters(), 1e-4)
    layer(torch.ones(8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return layer


def loaded(layer):
    layer.load_state_dict(nn.Linear(8, 8).state_dict())
    return layer


def assigned(layer):
    safetensors.torch.save_file(layer.state_dict(), "layer.safetensors")
    layer.load_state_dict(safetensors.torch.load_file("layer.safetensors"), assign=True)
    return layer


def unpickled(layer):
    torch.save(layer, "layer.pt")
    return torch.load("layer.pt", weights_only=False)


def set_through_data(layer):
    layer.weight.data = torch.eye(8)
    return layer


@pytest.mark.parametrize(
    "prepare", [trained, loaded, assigned, unpickled, set_through_data, copy.deepcopy]
)
def test_weights_that_the_user_brought_are_kept_beside_a_seeded_head(prepare):
    trunk = prepare(nn.Linear(8, 8))
    one, two = (
        Supplied.of("network", nn.Sequential(trunk, nn.Linear(8, 2)), 0).module for _ in range(2)
    )
    assert torch.equal(flat(one[0]), flat(trunk))
    assert torch.equal(flat(one), flat(two))


def test_a_closure_in_the_copy_calls_the_copy_s_layers():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)
            self.apply_layer = lambda x: self.layer(x)

    given = Net()
    own = Supplied.of("network", given, 0).module
    own.apply_layer(torch.ones(2)).sum().backward()
    assert own.layer.weight.grad is not None
    assert given.layer.weight.grad is None


def test_ranks_train_a_user_s_module_that_leaves_a_parameter_unused():
    given = nn.Linear(2, 2)
    given.spare = nn.Parameter(torch.zeros(1))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        world = World(torch.device("cpu"), control=dist.group.WORLD)
        parallel = world.parallel(Supplied.of("network", given, 0).module)
        for _ in range(3):
            parallel(torch.ones(2)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert parallel.module.bias.grad.tolist() == [3, 3]


def test_what_is_no_module_is_refused():
    with pytest.raises(DiscretaError, match="network must be a torch module"):
        Supplied.of("network", "resnet18", 0)


def test_a_loss_is_known_by_the_values_of_its_tensors():
    def weighted(last):
        return nn.CrossEntropyLoss(torch.tensor([1.0] * 9 + [last]))

    assert identity_of(weighted(2)) == identity_of(weighted(2)) != identity_of(weighted(3))
