import pytest
import timm
import torch
from support import seeded

from discreta import DiscretaError, didicm
from discreta.didicm.config import ModelSection
from discreta.didicm.networks.backbones import build_network
from discreta.didicm.prediction.inference import posterior

COUNTS = {18: 12_110_760, 34: 22_462_056, 50: 27_705_384, 101: 48_977_960, 152: 66_633_768}


@pytest.mark.parametrize(("depth", "count"), COUNTS.items())
def test_parameter_counts_are_the_paper_s(depth, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in didicm.didirn(depth, num_classes=1000).parameters()) == count


@pytest.mark.parametrize("backbone", ["didirn8", "test_resnet", "test_vit"])
@pytest.mark.parametrize("conditioning", ["head", "all"])
@pytest.mark.parametrize("method", ["cp", "cl", "full"])
def test_cached_and_uncached_sampling_agree(backbone, conditioning, method):
    model = {"backbone": backbone, "conditioning": conditioning}
    config = didicm.Config(model=model, sampler={"method": method, "steps": 2, "start": 0.8})
    network = build_network(config.model, 4, 32).eval()
    for parameter in network.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    images = torch.randn(3, 3, 32, 32)
    options = config.sampler.model_dump(include={"steps", "start", "spacing", "floor"})
    with torch.no_grad():
        uncached = getattr(didicm, f"sample_{method}")(
            lambda rows, label, noise: network(images[rows], label, noise),
            *(3, 4),
            **options,
            **({"generator": seeded()} if method == "cl" else {}),
        )
        features = network.encode(images)
        scores = network(images, torch.tensor([[0, 1]] * 3), torch.ones(3, 2)).log_softmax(2)
    cached = posterior(didicm.Classifier(network, list("abcd"), config), features, seeded())
    torch.testing.assert_close(cached.probs, uncached.probs, rtol=0, atol=1e-4)
    assert not torch.allclose(scores[:, 0], scores[:, 1]), "the noisy label has no effect"


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "test_efficientnet"])
@pytest.mark.parametrize("conditioning", ["head", "all"])
def test_conditioning_leaves_a_timm_backbone_s_features_unchanged_at_first(backbone, conditioning):
    network = build_network(ModelSection(backbone=backbone, conditioning=conditioning), 4, 160)
    stock = timm.create_model(backbone, num_classes=0).eval()
    network.trunk.load_state_dict(stock.state_dict())
    images, seen = torch.randn(2, 3, 160, 160), []
    network.fc.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    network.eval()(images, torch.tensor([1, 2]), torch.tensor([0.1, 3.0]))
    torch.testing.assert_close(seen[0], stock(images))


def test_an_unknown_backbone_names_the_nearest():
    with pytest.raises(DiscretaError, match="did you mean 'didirn50'"):
        build_network(ModelSection(backbone="didirn51"), 4, 32)
