"""The policies of RecurrentDDQN. Saved models refer to these classes by this module's name."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import get_device
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_mrm.checks import whole_number
from sb3_mrm.dqn.gru_network import GruQNetwork
from sb3_mrm.dqn.observations import Observation, count_rows, map_observations
from sb3_mrm.dqn.policies import fitting_extractor
from sb3_mrm.dqn.settings import choice

Explore = Callable[[np.ndarray], np.ndarray]


class MlpGruPolicy(DQNPolicy):
    """Online and target Q-networks with a GRU. It also takes the keywords of SB3's ``DQNPolicy``.

    Unless ``optimizer_class`` is given, the optimizer is AdamW.

    :param net_arch: widths of the dense layers after the GRU
    :param encoder_arch: widths of the dense layers before the GRU
    :param gru_hidden_size: units in each GRU layer; 64 by default
    :param n_gru_layers: number of GRU layers
    :param previous_action: also feed the previous action
    :param differences: also feed the change in the features since the previous step; by default on for
        this policy, and off for the two whose features may be learned
    :param scale_inputs: standardize features and differences by running statistics; default as above
    :param skip_connection: let the layers after the GRU also see the GRU's input
    :param layer_norm: normalize the dense layers around the GRU; on by default
    :param dueling: end in a state's value and the actions' advantages; on by default
    :param longest_memory: the steps that the slowest unit remembers for, before it has learned anything;
        None leaves the GRU as PyTorch initializes it
    :param bfloat16: compute the features in bfloat16; the algorithm passes its own setting on
    :param former_defaults: set on loading a file of format 1 or 2, which relies on the defaults of its time
    """

    q_net: GruQNetwork  # type: ignore[assignment]
    q_net_target: GruQNetwork  # type: ignore[assignment]
    default_extractor: ClassVar[type] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: Sequence[int] | None = None,
        *,
        encoder_arch: Sequence[int] = (64,),
        gru_hidden_size: int | None = None,
        n_gru_layers: int = 1,
        previous_action: bool = True,
        differences: bool | None = None,
        scale_inputs: bool | None = None,
        skip_connection: bool = True,
        layer_norm: bool | None = None,
        dueling: bool | None = None,
        longest_memory: int | None = 150,
        bfloat16: bool = False,
        former_defaults: bool = False,
        **kwargs: Any,
    ) -> None:
        normalize_images = kwargs.get("normalize_images", True)
        extractor = fitting_extractor(self.default_extractor, observation_space, normalize_images)
        is_flat = kwargs.setdefault("features_extractor_class", extractor) is FlattenExtractor
        if is_flat and isinstance(observation_space, spaces.Dict):
            raise ValueError("Dict observations need MultiInputGruPolicy")
        if "optimizer_class" not in kwargs:
            kwargs["optimizer_class"] = th.optim.AdamW
            decay = {"weight_decay": 0.3 if former_defaults else 0.01}
            kwargs["optimizer_kwargs"] = decay | (kwargs.get("optimizer_kwargs") or {})
        net_arch = [64] if net_arch is None else list(net_arch)
        if layer_norm is None:
            layer_norm = bool(encoder_arch or net_arch) and not former_defaults
        elif layer_norm and not (encoder_arch or net_arch):
            raise ValueError("layer_norm=True needs a hidden layer to normalize: add one to net_arch")
        if gru_hidden_size is None:
            gru_hidden_size = 32 if former_defaults else 64
        if longest_memory is not None:
            longest_memory = whole_number("longest_memory", longest_memory, 2)
        switches = {
            "previous_action": previous_action,
            "differences": is_flat if differences is None else differences,
            "scale_inputs": is_flat if scale_inputs is None else scale_inputs,
            "skip_connection": skip_connection,
            "layer_norm": layer_norm,
            "dueling": not former_defaults if dueling is None else dueling,
            "bfloat16": bfloat16,
        }
        for name, value in switches.items():
            choice(name, value, (False, True))
        self.gru_args: dict[str, Any] = {
            "encoder_arch": list(encoder_arch),
            "gru_hidden_size": whole_number("gru_hidden_size", gru_hidden_size, 1),
            "n_gru_layers": whole_number("n_gru_layers", n_gru_layers, 1),
            "longest_memory": longest_memory,
            **switches,
        }
        super().__init__(observation_space, action_space, lr_schedule, net_arch, **kwargs)

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Self:
        """Load a policy that was saved alone. Only a file of a former format leaves any setting out."""
        saved = th.load(path, map_location=get_device(device), weights_only=False)
        policy = cls(**saved["data"], former_defaults=True)
        policy.load_state_dict(saved["state_dict"])
        return policy.to(get_device(device))

    @property
    def state_size(self) -> int:
        """The length of one env's state, as stored with each sequence."""
        return sum(self.q_net.state_sizes)

    def make_q_net(self) -> GruQNetwork:  # type: ignore[override]
        return GruQNetwork(**self._update_features_extractor(self.net_args), **self.gru_args).to(self.device)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        explore: Explore | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Return the greedy actions and the state to pass to the next call.

        :param state: what the previous call returned, or None at the start. It holds one array of shape
            ``(1, n_envs, state_size)``.
        :param episode_start: for each env, whether to forget its state first
        :param explore: changes the greedy actions before the state records them
        """
        tensors, vectorized = self.obs_to_tensor(observation)
        n_envs = count_rows(tensors)
        shape = (1, n_envs, self.state_size)
        if state is not None and [np.shape(part) for part in state] != [shape]:
            raise ValueError(
                f"state must be None or what predict() returned for {n_envs} env(s): a tuple of one array "
                f"of shape {shape}, not {[np.shape(part) for part in state]}"
            )
        states = np.zeros(shape[1:], np.float32) if state is None else np.array(state[0][0], np.float32)
        if episode_start is not None:
            states[np.broadcast_to(np.asarray(episode_start, bool), n_envs)] = 0
        actions, states, _ = self.step(tensors, states, explore)
        return (actions if vectorized else actions.squeeze(0)), (states[None],)

    def step(
        self, observations: PyTorchObs, states: np.ndarray, explore: Explore | None
    ) -> tuple[np.ndarray, np.ndarray, th.Tensor]:
        """Return each env's action, its next state and the network's unscaled inputs."""
        if self.q_net.training:
            self.set_training_mode(False)
        device = self.q_net.gru.all_weights[0][0].device
        with th.inference_mode():
            sequence = map_observations(lambda part: part[None], observations)
            unrolled = self.q_net(sequence, None, th.as_tensor(states, device=device))
            actions = unrolled.q_values.cpu().numpy()[0].argmax(1)
            if explore is not None:
                actions = explore(actions)
            next_states = self.q_net.next_states(unrolled, th.as_tensor(actions, device=device))
        return actions, next_states.cpu().numpy(), unrolled.inputs

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        raise TypeError("A recurrent policy needs its state: call predict(observation, state, episode_start)")

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), **self.gru_args}


class CnnGruPolicy(MlpGruPolicy):
    """:class:`MlpGruPolicy` for images, with ``NatureCNN`` in front, or ``GridCNN`` for a small grid."""

    default_extractor = NatureCNN


class MultiInputGruPolicy(MlpGruPolicy):
    """:class:`MlpGruPolicy` for Dict observations, with SB3's ``CombinedExtractor`` in front."""

    default_extractor = CombinedExtractor
