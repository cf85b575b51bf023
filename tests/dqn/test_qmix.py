import numpy as np
import pytest
import torch as th

from sb3_mrm import DQN, QMixDQN
from tests.dqn.helpers import Counter, Watch, assert_same_weights, build, weights_of


def fixed_values(first, second, epsilon, **kwargs):
    """A model whose two networks give these Q-values everywhere."""
    epsilons = {"exploration_initial_eps": epsilon, "exploration_final_eps": epsilon}
    model = build(QMixDQN, Counter(), learning_starts=0, gradient_steps=0, **epsilons, **kwargs)
    for network, values in [(model.q_net, first), (model.q_net_second, second)]:
        network.q_net[-1].weight.data[:] = 0
        network.q_net[-1].bias.data[:] = th.tensor(values)
    return model


@pytest.mark.parametrize(
    ("first", "second", "epsilon", "kwargs", "shares", "greedy"),
    [
        # Action 0 wins when 3 w > 1 - w, which a uniform w does three times in four.
        ([3, 0, -9], [0, 1, -9], 0, {}, [0.75, 0.25, 0], 0),
        ([1, 0, -9], [0, 3, -9], 0, {"mixing": "equal"}, [0, 1, 0], 1),
        ([1, 0, -9], [0, 3, -9], 0, {"mixing": "none"}, [1, 0, 0], 0),
        # The one-hot term lifts only actions within epsilon * scale of the best.
        ([0, -0.4, -0.6], [0, -0.4, -0.6], 0.5, {}, [2 / 3, 1 / 3, 0], 0),
        ([0, -0.4, -0.6], [0, -0.4, -0.6], 0.5, {"one_hot_scale": 2}, [1 / 3, 1 / 3, 1 / 3], 0),
        ([0, -9, -9], [0, -9, -9], 0.6, {"exploration": "epsilon_greedy"}, [0.6, 0.2, 0.2], 0),
    ],
)
def test_action_shares(first, second, epsilon, kwargs, shares, greedy):
    model, watch = fixed_values(first, second, epsilon, **kwargs), Watch(lambda c: c.locals["actions"][0])
    model.learn(1000, watch)
    observations = np.zeros((1000, 2), np.float32)
    for actions in (watch.seen, model.predict(observations)[0]):
        np.testing.assert_allclose(np.bincount(actions, minlength=3) / 1000, shares, atol=0.05)
    assert (model.predict(observations, deterministic=True)[0] == greedy).all()


def copies(weight_copy, steps=200, **kwargs):
    """The second network's weights after each step, when it has zeros before it and the first has ones."""
    model = build(QMixDQN, gradient_steps=0, weight_copy=weight_copy, **kwargs)
    model.q_net.load_from_vector(np.ones(len(weights_of(model.q_net))))

    def read_and_clear(_):
        weights = weights_of(model.q_net_second)
        model.q_net_second.load_from_vector(np.zeros(len(weights)))
        return weights

    watch = Watch(read_and_clear)
    model.learn(steps, watch)
    return th.stack(watch.seen[1:])


@pytest.mark.parametrize("weight_copy", ["blend", "mask"])
def test_partial_copies_use_a_fresh_uniform_ratio(weight_copy):
    weights = copies(weight_copy, copy_interval=1)
    np.testing.assert_allclose(np.quantile(weights.mean(1), [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.1)
    if weight_copy == "blend":
        assert (weights == weights[:, :1]).all()
    else:
        assert weights.unique().tolist() == [0, 1]


def test_copies_follow_the_target_updates_by_default():
    assert copies("full", 8, target_update_interval=3).mean(1).tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert not copies("none", 8, target_update_interval=3).any()


def test_learning_is_dqns_and_leaves_the_second_network_alone():
    kwargs = {"learning_starts": 10**6, "target_update_interval": 10**6}
    mixed, plain = (build(algorithm, **kwargs).learn(60) for algorithm in (QMixDQN, DQN))
    start = weights_of(mixed.q_net)
    for model in (mixed, plain):
        np.random.seed(0)
        model.train(5, 8)
    assert_same_weights(mixed.q_net, plain.q_net)
    assert_same_weights(mixed.q_net_target, plain.q_net_target)
    assert th.equal(weights_of(mixed.q_net_second), start)
