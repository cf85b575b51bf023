"""The two public buffers: SB3's interface to the engine."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm.buffers import code_pickle
from sb3_mrm.buffers.batches import Batch, SequenceBatch, gather
from sb3_mrm.buffers.engine import Engine
from sb3_mrm.buffers.sampling.sampler import whole_partition
from sb3_mrm.buffers.sb3.adapter import StockAdapter
from sb3_mrm.buffers.sb3.fit import follow_model, training_model
from sb3_mrm.buffers.sb3.rows import steps_of
from sb3_mrm.buffers.settings import MAX_BUFFER_SIZE, MAX_ENVS, Settings
from sb3_mrm.checks import real_number, suggestion, whole_number
from sb3_mrm.rules import Label, Rule, Shares, resolve_partitions
from sb3_mrm.rules.labeller import plain_label
from sb3_mrm.rules.partitions import ordered_shares

FORMAT_VERSION = 1
_SB3_ARGUMENTS = (
    *("buffer_size", "observation_space", "action_space", "device", "n_envs"),
    *("optimize_memory_usage", "handle_timeout_termination"),
)
_CPU = th.device("cpu")


def _setting(name: str) -> Any:
    return property(lambda self: getattr(self._settings, name), doc="As given to the constructor.")


class PartitionedReplayBuffer(ReplayBuffer):
    """Replay split into partitions, each with a quota of every batch.

    The positional arguments are those of SB3's ``ReplayBuffer``. Each observation is stored once,
    whatever ``optimize_memory_usage`` says.

    :param rule: Names each transition's partition. A function of a :class:`~sb3_mrm.Transition`, its
        dotted import path, ``"info:KEY"``, or a built-in rule's name.
    :param quotas: Relative shares of a batch, by label or by position. Built-in rules have defaults.
    :param capacities: Fixed relative shares of ``buffer_size``, in the same form. Without them, or with
        ``"shared"``, nothing is evicted until the buffer is full. The paper's rules have defaults.
    :param bias_correction: Exponent, 0 to 1, of importance weights that undo the quotas.
    :param alpha: Priority exponent inside each partition; 0 draws uniformly.
    :param beta: Starting exponent of the importance weights that undo the priorities.
    :param beta_steps: Added transitions until beta reaches 1. By default it follows
        :meth:`set_progress`, or else takes 100,000.
    :param priority_offset: Added to each absolute TD error, so that every row can be drawn again.
    :param n_steps: Steps in each return.
    :param gamma: The algorithm's discount. Needed for ``n_steps > 1`` and for sequences.
    :param sequence_length: Store sequences of this many learning steps, for :meth:`draw_sequences`.
    :param burn_in: Steps kept before each sequence, at most ``sequence_length``.
    :param state_size: Length of the recurrent state kept with each sequence.
    """

    bias_correction = _setting("bias_correction")
    alpha = _setting("alpha")
    beta_steps = _setting("beta_steps")
    priority_offset = _setting("priority_offset")
    n_steps = _setting("n_steps")
    sequence_length = _setting("sequence_length")
    burn_in = _setting("burn_in")
    state_size = _setting("state_size")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        rule: Rule | str = "auto",
        quotas: Shares | None = None,
        capacities: Shares | str | None = None,
        bias_correction: float = 0.0,
        alpha: float = 0.0,
        beta: float = 0.4,
        beta_steps: int | None = None,
        priority_offset: float = 0.01,
        n_steps: int = 1,
        gamma: float | None = None,
        sequence_length: int | None = None,
        burn_in: int = 0,
        state_size: int = 0,
    ) -> None:
        subclass_attributes = set(vars(self))
        # SB3's constructors are skipped: they allocate their own storage and assign pos and full.
        self.n_envs = whole_number("n_envs", n_envs, 1, MAX_ENVS)
        self.buffer_size = max(whole_number("buffer_size", buffer_size, 1, MAX_BUFFER_SIZE) // self.n_envs, 1)
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.device = get_device(device)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._settings = Settings(
            *(bias_correction, alpha, beta, beta_steps, priority_offset),
            *(n_steps, gamma, sequence_length, burn_in, state_size),
        ).checked()
        self._rule = rule
        self._partitions = resolve_partitions(rule, quotas, capacities, observation_space, action_space)
        self._engine = self._new_engine(self.buffer_size * self.n_envs)
        self._engine.sampler.seed_from_numpy()
        self._adapter = StockAdapter()
        self._own_attributes = vars(self).keys() - subclass_attributes | {"_own_attributes"}

    def _new_engine(self, capacity: int) -> Engine:
        return self._settings.build_engine(
            capacity, self.n_envs, self.observation_space, self.action_space, self._partitions
        )

    @property
    def rule(self) -> Rule | str:
        return self._rule

    @property
    def gamma(self) -> float | None:
        """The discount, applied as rows are drawn. A model that trains from the buffer sets its own."""
        return self._settings.gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._settings = self._settings._replace(gamma=real_number("gamma", gamma, 0, 1))

    @property
    def labels(self) -> tuple[Label, ...]:
        return self._partitions.labels

    @property
    def quotas(self) -> dict[Label, float]:
        """Each label's share of a batch. They sum to 1."""
        return dict(zip(self.labels, self._engine.queues.arrays.quotas.tolist(), strict=True))

    @property
    def capacities(self) -> dict[Label, float] | None:
        """Each label's share of ``buffer_size``, or ``None`` when the partitions share their space."""
        shares = self._partitions.capacities
        return None if shares is None else dict(zip(self.labels, shares, strict=True))

    @property
    def prioritized(self) -> bool:
        return self._settings.alpha > 0

    @property
    def weighted(self) -> bool:
        """Whether a batch's weights can differ from 1."""
        return self._settings.alpha > 0 or self._settings.bias_correction > 0

    @property
    def beta(self) -> float:
        """The exponent of the priority weights now."""
        return self._engine.sampler.beta_at(self._engine.added)

    def set_progress(self, fraction_done: float) -> None:
        """Anneal beta by the share of training that is done. An explicit ``beta_steps`` comes first."""
        fraction_done = real_number("fraction_done", fraction_done, 0)
        if self._settings.beta_steps is None:
            self._engine.sampler.anneal_from(fraction_done, self._engine.added)

    def set_quotas(self, quotas: Shares) -> None:
        """Change the mix from the next batch on."""
        self._engine.queues.arrays.quotas[:] = ordered_shares("quotas", quotas, self.labels)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Sequence[dict[str, Any]],
        states: np.ndarray | None = None,
    ) -> None:
        """Add one step of every env.

        :param states: ``(n_envs, state_size)``: what a recurrent agent held before it saw ``obs``.
        """
        self._engine.add((obs, next_obs, action, reward, done, infos), states)

    def extend(self, buffer: ReplayBuffer) -> None:
        """Route in the rows of one of SB3's buffers, oldest first. It may have another ``n_envs``."""
        if not isinstance(getattr(buffer, "timeouts", None), np.ndarray):
            raise TypeError(
                f"extend() takes SB3's ReplayBuffer or DictReplayBuffer, not a {type(buffer).__name__}."
            )
        if (buffer.observation_space, buffer.action_space) != (self.observation_space, self.action_space):
            raise ValueError(
                f"extend() needs a buffer with the spaces {self.observation_space} and {self.action_space}, "
                f"not {buffer.observation_space} and {buffer.action_space}."
            )
        try:
            self._engine.add_all(buffer.n_envs, partial(steps_of, buffer), self._new_engine(capacity=1))
        except RuntimeError as error:
            raise RuntimeError(f"{error} Note that SB3's buffers keep no info for a rule to read.") from error

    def close_windows(self) -> None:
        """End the open n-step windows and sequences, as a time-out would. Call it on a manual reset."""
        self._engine.close_windows()

    def reset(self) -> None:
        """Forget every transition and statistic. The quotas and the random stream carry on."""
        emptied = self._new_engine(self.buffer_size * self.n_envs)
        emptied.succeed(self._engine)
        self._engine = emptied

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """SB3's interface. Weights and priorities reach a stock algorithm's loss through the rewards."""
        model = training_model()
        if model is not None and model.replay_buffer is self:
            follow_model(self, model)
        batch = self.draw(batch_size, env)
        rewards = batch.rewards
        if self.weighted:
            update = self.update_priorities if self.prioritized else None
            rewards = self._adapter.track(batch, update, in_train=model is not None)
        samples: Any = DictReplayBufferSamples if self._engine.pool.is_dict else ReplayBufferSamples
        return samples(*batch[:4], rewards, batch.discounts)

    def draw(self, batch_size: int, env: VecNormalize | None = None, *, batches: int = 1) -> Batch:
        """A batch for a training loop of your own, with its weights, handles and partitions.

        :param env: Normalises the observations and rewards.
        :param batches: Join this many batches, each split by quota on its own.
        """
        if self._settings.sequence_length is not None:
            raise ValueError("This buffer holds sequences. Use draw_sequences(), or RecurrentDDQN.")
        return self._draw(batch_size, batches, env)

    def draw_sequences(
        self, batch_size: int, env: VecNormalize | None = None, *, batches: int = 1
    ) -> SequenceBatch:
        """As :meth:`draw`, for a buffer with a ``sequence_length``."""
        if self._settings.sequence_length is None:
            raise ValueError("This buffer holds transitions. Use draw(), or build it with sequence_length.")
        return self._draw(batch_size, batches, env)

    def update_priorities(self, handles: Any, td_errors: Any) -> None:
        """Set the priorities of drawn rows from arrays or tensors. Rows evicted since are skipped."""
        if not self._settings.alpha:
            raise ValueError(
                "This buffer has no priorities. Give it alpha > 0, or use PrioritizedReplayBuffer."
            )
        self._engine.sampler.update(self._engine.queues.arrays, _to_array(handles), _to_array(td_errors))

    def transitions(self, label: Label) -> Any:
        """A partition's contents, oldest first and unnormalised, as a batch of NumPy arrays."""
        choice = whole_partition(self._engine.queues, self._engine.layout, self._position(label))
        return gather(self._engine, choice, None, self.gamma, self.handle_timeout_termination, np.asarray)

    def priorities(self, label: Label) -> np.ndarray:
        """The priorities of :meth:`transitions`, before the exponent alpha."""
        return self._engine.queues.leaves(self._position(label)) ** (1 / (self.alpha or 1))

    def stats(self) -> dict[Label, dict[str, Any]]:
        """For each label: ``stored`` and ``capacity`` in steps; ``arrivals``; its ``quota``; the rows
        ``sampled`` and their ``sampled_share``; and the mean ``age`` of its rows, in added transitions.
        """
        return dict(zip(self.labels, self._engine.queues.stats(), strict=True))

    def _draw(self, batch_size: int, batches: int, env: VecNormalize | None) -> Any:
        choice = self._engine.choose(batch_size, batches)
        to_tensor = th.from_numpy if self.device == _CPU else partial(th.as_tensor, device=self.device)
        return gather(
            self._engine, choice, env, self._settings.gamma, self.handle_timeout_termination, to_tensor
        )

    def _position(self, label: Label) -> int:
        if plain_label(label) not in self.labels:
            raise ValueError(
                f"Unknown label {label!r}.{suggestion(label, self.labels)} Use one of {self.labels}."
            )
        return self.labels.index(plain_label(label))

    # SB3 counts in steps of all envs together, and reads these four.

    def size(self) -> int:
        return min(-(-self._engine.stored // self.n_envs), self.buffer_size)

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self.size() == self.buffer_size

    @property
    def pos(self) -> int:  # type: ignore[override]
        return self._engine.added // self.n_envs % self.buffer_size

    @property
    def dones(self) -> Any:  # type: ignore[override]
        return _EpisodeCutter(self)

    def __getstate__(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in _SB3_ARGUMENTS} | self._settings._asdict()
        arguments.update(buffer_size=self.buffer_size * self.n_envs, device=str(self.device))
        partitions = {"rule": self.rule, "quotas": self.quotas, "capacities": self.capacities or "shared"}
        return {
            "format_version": FORMAT_VERSION,
            "arguments": arguments,
            "partitions": code_pickle.dumps(partitions, owner=self),
            "engine": self._engine.state(),
            "subclass_attributes": {k: v for k, v in vars(self).items() if k not in self._own_attributes},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"This buffer was saved in format {state.get('format_version')}, and this sb3-mrm reads "
                f"format {FORMAT_VERSION}. Upgrade sb3-mrm."
            )
        partitions, global_random = code_pickle.loads(state["partitions"], owner=self), np.random.get_state()
        PartitionedReplayBuffer.__init__(self, **state["arguments"], **partitions)
        np.random.set_state(global_random)  # Copying a buffer must not change a seeded run.
        try:
            self._engine.restore(state["engine"])
        except (ValueError, KeyError) as error:
            raise ValueError(f"This saved buffer is damaged ({error}). Load another copy.") from error
        vars(self).update(state["subclass_attributes"])

    def __copy__(self) -> "PartitionedReplayBuffer":
        return copy.deepcopy(self)  # Two engines on one pool would overwrite each other's rows.


class PrioritizedReplayBuffer(PartitionedReplayBuffer):
    """Proportional prioritized replay: one partition, with priorities.

    It takes the keywords of :class:`PartitionedReplayBuffer`, except those about partitions.
    """

    def __init__(self, *args: Any, alpha: float = 0.6, **kwargs: Any) -> None:
        if refused := sorted(kwargs.keys() & {"rule", "quotas", "capacities", "bias_correction"}):
            raise ValueError(
                f"PrioritizedReplayBuffer has one partition, so it takes no {' or '.join(refused)}. "
                "Use PartitionedReplayBuffer with alpha > 0."
            )
        super().__init__(*args, rule="uniform", alpha=alpha, **kwargs)


class _EpisodeCutter:
    """With ``optimize_memory_usage``, a second ``learn()`` ends the episode by writing into ``dones``."""

    def __init__(self, buffer: PartitionedReplayBuffer) -> None:
        self._buffer = buffer

    def __setitem__(self, _position: int, _done: bool) -> None:
        self._buffer.close_windows()


def _to_array(values: Any) -> np.ndarray:
    if type(values) is np.ndarray:  # Far quicker to ask than whether it is a tensor.
        return values
    if isinstance(values, th.Tensor):
        return (values.float() if values.dtype is th.bfloat16 else values).numpy(force=True)
    return np.asarray(values)
