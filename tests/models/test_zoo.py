import numpy as np
import pytest
import torch

from hwsim.models.resnet import ResNet
from hwsim.models.sources import load_model
from hwsim.models.zoo import ASSETS, BUILTIN, load_digits


@pytest.mark.parametrize(("name", "documented"), [("digits-resnet", 497), ("digits-vit", 495), ("digits-bnn", 491)])
def test_accuracy_is_as_documented(name, documented):
    model = load_model(name)
    [(inputs, labels)] = model.data.batches(500)
    with torch.no_grad():
        predicted = model.module(torch.from_numpy(inputs)).argmax(1).numpy()
    assert (predicted == labels).sum() == documented
    assert not model.module.training
    assert model.preprocess.shape == model.data.sample_shape == model.calibration.sample_shape == (1, 8, 8)


@pytest.mark.parametrize("name", BUILTIN)
def test_exports_with_a_dynamic_batch(name):
    module = load_model(name).module
    inputs = torch.from_numpy(load_digits("test")[0])
    program = torch.export.export(module, (inputs[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    for size in (1, 7):
        torch.testing.assert_close(program.module()(inputs[:size]), module(inputs[:size]))


def test_every_layer_of_the_binary_network_multiplies_256_signs_by_signs():
    module, operands = load_model("digits-bnn").module, []
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda layer, inputs: operands.extend([inputs[0], layer.weight]))
    module(torch.from_numpy(load_digits("test")[0]))
    assert [(x.shape[1], x.unique().tolist()) for x in operands] == [(256, [-1, 1])] * 6


def test_no_calibration_digit_is_a_test_digit():
    test, calibration = ({x.tobytes() for x in load_digits(split)[0]} for split in ("test", "calibration"))
    assert (len(test), len(calibration)) == (500, 128)
    assert not test & calibration
    assert np.unique(load_digits("calibration")[1]).size == 10


def test_assets_stay_small():
    assert sum(file.stat().st_size for file in ASSETS.iterdir()) < 2_000_000


def test_default_resnet_is_resnet_18():
    with torch.device("meta"):
        model = ResNet()
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_689_512
    assert {"bn1.weight", "layer1.0.conv1.weight", "layer2.0.downsample.0.weight"} < model.state_dict().keys()
