"""`to_torch`: the module has the Classifier's logits and gradients, and serves PyTorch's tools."""

import jax
import pytest
import torch

import jaxperturb as jp
import torch_bridge as tb
from tests.helpers import assert_close, channels_first, torch_pass
from torch_bridge import torch_module
from torch_bridge.reference import Normalized

pytestmark = pytest.mark.float32


@pytest.fixture
def twins(model, module):
    """The converted model back in PyTorch, and the module that it came from."""
    return tb.to_torch(model), Normalized(module, model.mean, model.std).eval()


@pytest.fixture(params=["numpy", "dlpack"])
def each_route(request, monkeypatch):
    """Sends host tensors through the route that GPU tensors take, too."""
    monkeypatch.setattr(torch_module, "_crosses_by_dlpack", lambda x: request.param == "dlpack")


@pytest.mark.usefixtures("each_route")
@pytest.mark.parametrize("count", [1, 5, 135])
def test_logits_and_input_gradients(twins, images, count):
    pixels = images[[index % 5 for index in range(count)]] * torch.rand(count, 1, 1, 1).numpy()
    for ours, theirs in zip(*(torch_pass(twin, pixels) for twin in twins), strict=True):
        assert_close(ours, theirs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tensors_on_a_gpu_stay_there(twins, images):
    bridged, original = twins
    x = channels_first(images).cuda().requires_grad_()
    logits = bridged(x)
    logits.sum().backward()
    assert logits.is_cuda
    assert x.grad.is_cuda
    assert_close(logits.detach().cpu(), original(channels_first(images)))


@pytest.mark.usefixtures("each_route")
def test_odd_inputs(twins, images):
    bridged, original = twins
    x = channels_first(images)
    assert bridged(x.double()).dtype == torch.float64
    assert_close(bridged(x.flip(3)[::2]), original(x.flip(3)[::2]))
    assert bridged(x[:0]).shape == (0, 10)
    with pytest.raises(ValueError, match=r"\(N, 3, 20, 24\)"):
        bridged(torch.tensor(images))


@pytest.mark.usefixtures("each_route")
def test_a_stochastic_model_keeps_its_noise_for_the_backward_pass(images):
    def noisy(x, key):
        return x.mean((1, 2)) * jax.random.normal(key, (len(x), 3))

    bridged = tb.to_torch(jp.Classifier(noisy, stochastic=True))
    x = channels_first(images[[0] * 135]).requires_grad_()  # several chunks, with padding
    logits = bridged(x)
    logits.sum().backward()
    assert len(logits.unique(dim=0)) == len(x)
    assert_close((x.grad * x).sum((2, 3)).detach(), logits.detach())  # the model is linear
    assert not torch.equal(bridged(x), logits)


@pytest.mark.parametrize("norm", ["LinfPGD", "L2PGD"])
def test_foolbox_finds_the_same_attack(twins, images, norm):
    import foolbox

    x = channels_first(images)
    labels = twins[1](x).argmax(1)
    eps = {"LinfPGD": 0.1, "L2PGD": 2.0}[norm]
    attack = getattr(foolbox.attacks, norm)(steps=10, rel_stepsize=0.25, random_start=False)
    ours, theirs = (
        attack(foolbox.PyTorchModel(twin, (0, 1), "cpu"), x, labels, epsilons=eps) for twin in twins
    )
    assert theirs[2].any()
    assert ours[2].tolist() == theirs[2].tolist()
    assert ((ours[1] - theirs[1]).abs() > 1e-4).float().mean() < 1e-3


def test_captum_finds_the_same_attributions(twins, images):
    from captum.attr import IntegratedGradients

    x = channels_first(images)
    ours, theirs = (IntegratedGradients(twin).attribute(x, target=3, n_steps=20) for twin in twins)
    assert_close(ours, theirs)
