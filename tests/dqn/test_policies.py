"""Layer norm, the dueling head, the convolution for grids and bfloat16."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.dqn import policies as stock
from torch import nn

from sb3_mrm import DQN, QMixDQN
from sb3_mrm.dqn import CombinedGridExtractor, GridCNN, MlpPolicy, QMixPolicy
from sb3_mrm.dqn.policies import precision
from tests.dqn.helpers import Counter, Noise, assert_same_weights, build, weights_of

MINATAR = spaces.Box(0, 1, (10, 10, 4), bool)
MINIGRID = spaces.Box(0, 255, (7, 7, 3), np.uint8)
IMAGE = spaces.Box(0, 255, (2, 36, 36), np.uint8)
needs_bfloat16 = pytest.mark.skipif(not precision.has_bfloat16(th.device("cpu")), reason="no bfloat16")


def set_dense(layer, weight, bias):
    layer.load_state_dict({"weight": th.tensor(weight), "bias": th.tensor(bias)})


def kinds_of(network):
    return [type(layer).__name__ for layer in network.modules() if not list(layer.children())]


def test_dueling_by_hand():
    network = build(DQN, Counter(), policy_kwargs={"net_arch": [], "dueling": True}).q_net
    set_dense(network.q_net[0].value[0], [[1, 2]], [5])
    set_dense(network.q_net[0].advantage[0], [[1, 0], [0, 1], [1, 1]], [0, 0, 1])
    # V = 16 and A = (3, 4, 8), whose mean is 5; then V = 5 and A = (0, 0, 1).
    expected = th.tensor([[14, 15, 19], [14 / 3, 14 / 3, 17 / 3]])
    th.testing.assert_close(network(th.tensor([[3.0, 4], [0, 0]])), expected)


def test_each_dueling_stream_has_its_own_last_hidden_layer():
    network = build(DQN, Counter(), policy_kwargs={"net_arch": [7, 5], "dueling": True}).q_net
    shapes = [tuple(each.shape) for each in network.parameters() if each.ndim == 2]
    assert shapes == [(7, 2), (5, 7), (1, 5), (5, 7), (3, 5)]


def test_layer_norm_by_hand():
    network = build(DQN, Counter(), policy_kwargs={"net_arch": [4], "layer_norm": True}).q_net
    set_dense(network.q_net[0], [[1, 0], [0, 1], [1, 1], [0, 0]], [0, 0, 0, 0])
    set_dense(network.q_net[-1], [[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 1]], [0, 0, 10])
    # (1, 7, 8, 0) has a mean of 4 and a variance of 12.5, so ReLU passes (0, 3, 4, 0) / sqrt(12.5).
    th.testing.assert_close(network(th.tensor([[1.0, 7]])), th.tensor([[0, 0.848528, 11.979899]]))


def test_a_convolution_is_normalised_over_all_channels_and_places():
    extractor = GridCNN(spaces.Box(0, 9, (3, 4, 1)), filters=2, layer_norm=True)
    weight = th.zeros(2, 1, 3, 3)
    weight[0, 0, 0, 0] = weight[1, 0, 1, 0] = 1
    extractor.cnn[0].load_state_dict({"weight": weight, "bias": th.zeros(2)})
    extractor.linear = nn.Identity()
    grid = th.tensor([[1.0, 7, 5, 5], [8, 0, 5, 5], [5, 5, 5, 5]])  # the filters pick (1, 7) and (8, 0)
    th.testing.assert_close(extractor(grid[None, :, :, None]), th.tensor([[0, 0.848528, 1.131371, 0]]))


def test_pooled_filters_add_a_pattern_wherever_it_lies():
    extractor = GridCNN(spaces.Box(0, 1, (6, 7, 1)), features_dim=1, pooled_filters=2)
    weight = th.zeros(2, 1, 5, 5)
    weight[0, 0, 2, 2:4] = 1  # two neighbours in a row give 2, and the other filter always gives 1.5
    extractor.pooled[0].load_state_dict({"weight": weight, "bias": th.tensor([0, 1.5])})
    set_dense(extractor.pooled[-1], [[7, 3]], [0])
    set_dense(extractor.linear[0], [[0] * 16 * 4 * 5], [10])
    grids = th.zeros(3, 6, 7, 1)
    grids[0, 0, :2] = grids[1, 5, 5:] = grids[2, 2:4, 3] = 1  # in two corners, and then in a column
    th.testing.assert_close(extractor(grids), th.tensor([[17.0], [17], [13]]), atol=1e-3, rtol=0)


def test_pooled_filters_go_with_layer_norm_and_noise_and_are_saved(tmp_path):
    network = {"layer_norm": True, "noisy": True, "features_extractor_kwargs": {"pooled_filters": 4}}
    model = build(DQN, Noise(MINATAR), "Cnn", policy_kwargs=network).learn(12)
    assert kinds_of(model.q_net.features_extractor) == [
        *("Conv2d", "GroupNorm", "ReLU", "Flatten", "NoisyLinear", "LayerNorm", "ReLU"),
        *("Conv2d", "MaxPool2d", "Flatten", "LayerNorm", "ReLU", "NoisyLinear"),
    ]
    model.save(tmp_path / "model")
    assert_same_weights(DQN.load(tmp_path / "model", device="cpu").policy, model.policy)


@pytest.mark.parametrize(
    ("space", "extractor_kwargs", "convolutions"),
    [(IMAGE, {}, 3), (MINATAR, {}, 1), (MINATAR, {"layer_norm": True}, 1)],
)
def test_layer_norm_reaches_into_stock_extractors_once(space, extractor_kwargs, convolutions):
    policy_kwargs = {"layer_norm": True, "features_extractor_kwargs": extractor_kwargs}
    kinds = kinds_of(build(DQN, Noise(space), "Cnn", policy_kwargs=policy_kwargs).q_net)
    dense = ["Flatten", "Linear", "LayerNorm", "ReLU", "Linear"]
    assert kinds == ["Conv2d", "GroupNorm", "ReLU"] * convolutions + dense


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((10, 10, 4), 2), ((4, 10, 10), 0), ((10, 10, 10), 2), ((7, 7, 12), 2), ((6, 9, 2), 2), ((2, 6, 9), 0)],
)
def test_the_channels_are_found(shape, axis):
    extractor, grids = GridCNN(spaces.Box(0, 1, shape)), th.rand(2, *shape)
    expected = extractor.linear(extractor.cnn(grids if axis == 0 else grids.permute(0, 3, 1, 2)))
    th.testing.assert_close(extractor(grids), expected)


@pytest.mark.parametrize("algorithm", [DQN, QMixDQN])
@pytest.mark.parametrize(
    ("space", "extractor"),
    [
        (MINATAR, GridCNN),
        (MINIGRID, GridCNN),
        (spaces.MultiBinary((2, 5, 1)), GridCNN),
        (spaces.Dict(image=MINIGRID, direction=spaces.Discrete(4)), CombinedGridExtractor),
        (IMAGE, NatureCNN),
        (spaces.Dict(grid=MINATAR), CombinedExtractor),  # SB3 flattens it
    ],
)
def test_a_fitting_extractor_trains_and_is_saved(algorithm, space, extractor, tmp_path):
    policy = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn"
    model = build(algorithm, Noise(space), policy, policy_kwargs={"layer_norm": True, "dueling": True})
    before = next(model.q_net.parameters()).clone()
    model.learn(12).save(tmp_path / "model")
    assert type(model.q_net.features_extractor) is extractor
    assert not th.equal(before, next(model.q_net.parameters()))
    assert_same_weights(algorithm.load(tmp_path / "model", device="cpu").policy, model.policy)
    model.policy.save(tmp_path / "policy")
    alone = (MlpPolicy if algorithm is DQN else QMixPolicy).load(tmp_path / "policy", device="cpu")
    assert_same_weights(alone, model.policy)


def test_a_stock_algorithm_takes_the_extractors():
    space = spaces.Dict(grid=MINATAR, image=IMAGE, vector=spaces.Box(0, 1, (3,)))
    policy_kwargs = {"features_extractor_class": CombinedGridExtractor}
    model = sb3.A2C("MultiInputPolicy", Noise(space), policy_kwargs=policy_kwargs, device="cpu").learn(5)
    parts = {key: type(part) for key, part in model.policy.features_extractor.extractors.items()}
    assert parts == {"grid": GridCNN, "image": NatureCNN, "vector": nn.Flatten}


def test_without_options_the_saved_policy_is_sb3s(tmp_path):
    model = build(DQN, Noise(IMAGE), "Cnn")
    assert model.policy_class is stock.CnnPolicy and type(model.q_net) is stock.QNetwork
    model.policy.save(tmp_path / "policy")
    assert_same_weights(stock.CnnPolicy.load(tmp_path / "policy", device="cpu"), model.policy)


@needs_bfloat16
@pytest.mark.parametrize("algorithm", [DQN, QMixDQN])
def test_bfloat16_computes_the_features_alone_and_is_saved(algorithm, tmp_path):
    def types_of(model):
        types = []
        for layer in (model.q_net.features_extractor.cnn[0], model.q_net.q_net[0]):
            layer.register_forward_hook(lambda _, __, output: types.append(output.dtype))
        model.predict(MINATAR.sample(), deterministic=True)
        return types

    build(algorithm, Noise(MINATAR), "Cnn", bfloat16=True).learn(12).save(path := tmp_path / "model")
    model = algorithm.load(path, device="cpu")
    assert types_of(model) == [th.bfloat16, th.float32] and weights_of(model.policy).dtype is th.float32
    assert types_of(algorithm.load(path, device="cpu", bfloat16=False)) == [th.float32, th.float32]


@pytest.mark.parametrize("algorithm", [DQN, QMixDQN])
@pytest.mark.parametrize("name", ["MlpPolicy", "CnnPolicy", "MultiInputPolicy"])
def test_a_zoo_block_may_name_the_network_settings(algorithm, name):
    blocks = pytest.importorskip("sb3_mrm.zoo.blocks")
    assert {"layer_norm", "dueling", "optimizer_kwargs"} <= blocks.parameters(
        algorithm.policy_aliases[name]
    ).keys()


class OwnPolicy(stock.CnnPolicy):
    pass


@pytest.mark.parametrize("algorithm", [DQN, QMixDQN])
@pytest.mark.parametrize(
    ("policy", "kwargs", "message"),
    [
        ("MlpPolicy", {"policy_kwargs": {"layer_norm": True, "net_arch": []}}, "add one to net_arch"),
        ("MlpPolicy", {"policy_kwargs": {"dueling": "no"}}, "dueling must be one of"),
        ("CnnPolicy", {"policy_kwargs": {"bfloat16": True}}, "move it out of policy_kwargs"),
        ("MlpPolicy", {"bfloat16": True}, "extractor with layers"),
        (OwnPolicy, {"bfloat16": True}, "OwnPolicy has no bfloat16"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(algorithm, policy, kwargs, message, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: True)
    with pytest.raises(ValueError, match=message):
        algorithm(policy, Noise(IMAGE), buffer_size=10, **kwargs)


def test_a_device_without_bfloat16_is_refused(monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: False)
    with pytest.raises(ValueError, match="pass bfloat16=False"):
        build(DQN, Noise(MINATAR), "Cnn", bfloat16=True)
