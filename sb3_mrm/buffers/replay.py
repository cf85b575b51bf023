"""The two public buffers: SB3's interface to the engine."""

import copy
import os
from collections import Counter
from functools import partial
from operator import attrgetter
from threading import RLock
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm.buffers import migrations, saving
from sb3_mrm.buffers.batches import Batch, Convert, SequenceBatch, gather, to_array
from sb3_mrm.buffers.data.transfer import STORED_ALREADY, DataTransfer
from sb3_mrm.buffers.engine import Engine
from sb3_mrm.buffers.records import DRAWS, Column
from sb3_mrm.buffers.sampling.sampler import Choice, whole_partition
from sb3_mrm.buffers.sampling.schemes import PriorityFunction
from sb3_mrm.buffers.sb3.loading import carry_over
from sb3_mrm.buffers.sb3.samples import HOLDS_SEQUENCES
from sb3_mrm.buffers.sb3.stale_models import refuse_stale_model
from sb3_mrm.buffers.settings import MAX_BUFFER_SIZE, MAX_ENVS, Settings
from sb3_mrm.buffers.steps import Infos, Observations
from sb3_mrm.callers import caller, direct_caller
from sb3_mrm.checks import real_number, suggestion, whole_number
from sb3_mrm.rules import Label, Rule, Shares, resolve_partitions
from sb3_mrm.rules.labeller import FunctionLabeller, plain_label
from sb3_mrm.rules.partitions import batch_shares, changed_quotas
from sb3_mrm.stale_code import StaleFunction

_SB3_ARGUMENTS = (
    *("buffer_size", "observation_space", "action_space", "device", "n_envs"),
    *("optimize_memory_usage", "handle_timeout_termination"),
)
_CPU = th.device("cpu")


def _setting(name: str, source: str = "_settings") -> Any:
    return property(attrgetter(f"{source}.{name}"), doc="Fixed when the buffer is built.")


class PartitionedReplayBuffer(DataTransfer):
    """Replay split into partitions, each with a quota of every batch.

    The positional arguments are those of SB3's ``ReplayBuffer``. Each observation is stored once,
    whatever ``optimize_memory_usage`` says.

    :param rule: Names each transition's partition. A function of a :class:`~sb3_mrm.Transition`, its
        dotted import path, ``"info:KEY"``, or a built-in rule's name. The default, ``"auto"``, needs no
        knowledge of the task, and brings the scheme of that name.
    :param quotas: Relative shares of a batch, by label or by position. Built-in rules have defaults.
    :param capacities: Fixed relative shares of ``buffer_size``, in the same form. Without them, or with
        ``"shared"``, nothing is evicted until the buffer is full. The paper's rules have defaults.
    :param bias_correction: Exponent, 0 to 1, of importance weights that undo the quotas.
    :param scheme: The priorities inside each partition: ``"auto"``, ``"proportional"``, ``"lap"``, or a
        function of absolute TD errors and the offset. It supplies the defaults of the next five.
    :param alpha: Priority exponent; 0 switches priorities off. Without a scheme, giving it asks for
        proportional ones.
    :param beta: Starting exponent of the importance weights that undo the priorities.
    :param beta_steps: Added transitions until beta reaches 1. By default it follows the model's progress.
    :param priority_offset: Keeps every priority above zero. By default it follows the size of the errors.
    :param recency: A row is drawn in proportion to its arrival time raised to this power.
    :param n_steps: Steps in each return.
    :param gamma: The algorithm's discount. Needed for ``n_steps > 1`` and for sequences.
    :param sequence_length: Store sequences of this many learning steps, for :meth:`draw_sequences`.
    :param burn_in: Steps kept before each sequence, at most ``sequence_length``.
    :param state_size: Length of the recurrent state kept with each sequence.
    :param compression: ``"auto"`` compresses images, without loss, where that pays; ``"none"`` never does.
    :param storage_dir: A folder for files that hold the observations, in the place of memory.
    :param demonstrations: Episodes, a Minari dataset or its id, a replay buffer, or the path of one of these.
        They fill the partition ``"demonstrations"``, which is never evicted, lies outside ``buffer_size``,
        and gets half of each batch unless ``quotas`` name it.
    :param action_masks: Keep each step's ``info["action_mask"]``, the legal actions at its next observation.
        Batches then have the attribute ``next_action_masks``. Our algorithms set this from their env.
    """

    bias_correction: float = _setting("bias_correction")
    alpha: float = _setting("alpha", "_scheme")
    beta_steps: int | None = _setting("beta_steps")
    priority_offset: float | None = _setting("priority_offset", "_scheme")
    recency: float = _setting("recency", "_scheme")
    n_steps: int = _setting("n_steps")
    sequence_length: int | None = _setting("sequence_length")
    burn_in: int = _setting("burn_in")
    state_size: int = _setting("state_size")
    compression: str = _setting("compression")
    storage_dir: str | None = _setting("storage_dir")
    action_masks: bool = _setting("action_masks")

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
        scheme: PriorityFunction | str | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        beta_steps: int | None = None,
        priority_offset: float | None = None,
        recency: float | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
        sequence_length: int | None = None,
        burn_in: int = 0,
        state_size: int = 0,
        compression: str = "auto",
        storage_dir: str | os.PathLike[str] | None = None,
        demonstrations: Any = None,
        action_masks: bool = False,
    ) -> None:
        refuse_stale_model()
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
            *(bias_correction, scheme, alpha, beta, beta_steps, priority_offset, recency),
            *(n_steps, gamma, sequence_length, burn_in, state_size, compression, storage_dir),
            action_masks,
        ).checked()
        self._rule = rule
        self._partitions = resolve_partitions(
            rule, quotas, capacities, observation_space, action_space, demonstrations is not None
        )
        self._scheme = self._settings.scheme_for(self._partitions)
        self._engine = self._new_engine(self.buffer_size * self.n_envs)
        # SB3 gives a buffer no seed, but seeds NumPy's global generator just before building it.
        self._engine.sampler.arrays.random_state[0] = np.random.randint(2**64, dtype=np.uint64)
        self._engine_lock = RLock()
        self._start_sampling()
        self.track_td_errors = False
        """Set it to have :meth:`stats` report errors even if the buffer has no priorities."""
        self._copies = Counter[int]()  # By the state of the random stream.
        self._start_with(demonstrations)
        self._own_attributes = vars(self).keys() - subclass_attributes | {"_own_attributes"}

    def _new_engine(self, capacity: int) -> Engine:
        return Engine(
            self._settings,
            self._partitions,
            capacity,
            self.n_envs,
            self.observation_space,
            self._columns(),
            self._before_new_stream,
            int(self.action_space.n) if self.action_masks else 0,  # type: ignore[attr-defined]
        )

    def _columns(self) -> list[Column]:
        return self._settings.columns(self.action_space)

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the contents take, with all bookkeeping."""
        with self._engine_lock:
            return self._engine.nbytes

    @property
    def rule(self) -> Rule | str:
        """Fixed when the buffer is built. Only one that another Python saved as bytecode can be set."""
        return self._rule

    @rule.setter
    def rule(self, rule: Rule | str) -> None:
        if not isinstance(self._rule, StaleFunction):
            raise AttributeError("The rule is fixed. Build a buffer with the new one, and extend() it.")
        quotas = dict.fromkeys(self.labels[: self._partitions.rule_partitions], 1)
        labeller = resolve_partitions(rule, quotas, None, self.observation_space, self.action_space).labeller
        if not isinstance(labeller, FunctionLabeller):
            raise ValueError(f"The saved rule was a function, not the built-in {rule!r}. Give that function.")
        with self._engine_lock:
            self._engine.labeller = labeller.with_state(self._engine.labeller.state())
            self._rule, self._partitions = rule, self._partitions._replace(labeller=labeller)
            self._show_rule_the_envs_layout()

    @property
    def gamma(self) -> float | None:
        """The discount, applied as rows are drawn. A model that trains from the buffer sets its own."""
        return self._settings.gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._settings = self._settings._replace(gamma=real_number("gamma", gamma, 0, 1))

    @property
    def labels(self) -> tuple[Label, ...]:
        """The partitions' labels, in the order that a batch's ``partitions`` refer to."""
        return self._partitions.labels

    @property
    def quotas(self) -> dict[Label, float]:
        """Each label's share of a batch. They sum to 1."""
        return batch_shares(self._partitions, self._engine.queues.arrays.quotas.tolist())

    @property
    def capacities(self) -> dict[Label, float] | None:
        """Each label's share of ``buffer_size``, or ``None`` when the partitions share their space."""
        shares = self._partitions.capacities
        return None if shares is None else dict(zip(self.labels[: len(shares)], shares, strict=True))

    @property
    def prioritized(self) -> bool:
        """Whether the buffer keeps priorities."""
        return self._scheme.alpha > 0

    @property
    def weighted(self) -> bool:
        """Whether a batch's weights can differ from 1."""
        return self._scheme.alpha > 0 or self._settings.bias_correction > 0

    @property
    def wants_td_errors(self) -> bool:
        """Whether :meth:`update_priorities` has a use for errors: as priorities, or for :meth:`stats`."""
        return self._scheme.alpha > 0 or self.track_td_errors

    @property
    def beta(self) -> float:
        """The exponent of the priority weights now."""
        return self._engine.sampler.beta_at(self._engine.added)

    @property
    def unclipping(self) -> float | None:
        """How far, from 0 to 1, the Huber loss's clipping is to be undone now. ``None`` means never."""
        return self.beta if self._scheme.unclips and self._scheme.alpha else None

    def set_progress(self, fraction_done: float) -> None:
        """Anneal beta by the share of training that is done. An explicit ``beta_steps`` comes first."""
        fraction_done = real_number("fraction_done", fraction_done, 0)
        if self._settings.beta_steps is None:
            progress = self._engine.sampler.arrays.progress
            progress[0], progress[1] = fraction_done / self._scheme.beta_end, self._engine.added

    def set_quotas(self, quotas: Shares) -> None:
        """Change the mix from the next batch on. What is stored and evicted stays as it was.

        ``{"demonstrations": 0.1}`` alone sets their share of a batch, and quotas without them leave it.
        """
        with self._engine_lock:
            queues = self._engine.queues
            queues.set_quotas(changed_quotas(self._partitions, queues.arrays.quotas.tolist(), quotas))

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Infos,
        states: ArrayLike | None = None,
        truncations: ArrayLike | None = None,
    ) -> None:
        """Add one step of every env, from one of SB3's vector envs or one of Gymnasium's.

        :param done: With Gymnasium's ``infos`` or with ``truncations``, the terminations alone.
        :param states: ``(n_envs, state_size)``: what a recurrent agent held before it saw ``obs``.
        """
        extras = None if states is None else {"states": states}
        with self._engine_lock:
            self._engine.add((obs, next_obs, action, reward, done, infos, truncations, extras))

    def reset(self) -> None:
        """Forget every transition and statistic. The demonstrations, quotas and random stream carry on."""
        emptied = self._new_engine(self.buffer_size * self.n_envs)
        with self._engine_lock:
            demonstrations = self._demonstrations()
            emptied.carry_on_from(self._engine)
            self._engine = emptied
            self._pour(demonstrations)

    def draw(self, batch_size: int, env: VecNormalize | None = None, *, batches: int = 1) -> Batch[th.Tensor]:
        """A batch for a training loop of your own, with its weights, handles and partitions.

        :param env: Normalises the observations and rewards.
        :param batches: Join this many batches, each split by quota on its own.
        """
        if self._settings.sequence_length is not None:
            raise ValueError(HOLDS_SEQUENCES)
        with self._engine_lock:
            return self._gather(self._engine.choose(batch_size, batches), env)

    def draw_sequences(
        self, batch_size: int, env: VecNormalize | None = None, *, batches: int = 1, trim: bool = False
    ) -> SequenceBatch[th.Tensor]:
        """As :meth:`draw`, for a buffer with a ``sequence_length``.

        :param trim: Leave out the last steps where they are padding in every sequence.
        """
        if self._settings.sequence_length is None:
            raise ValueError("This buffer holds transitions. Use draw(), or build it with sequence_length.")
        with self._engine_lock:
            return self._gather(self._engine.choose(batch_size, batches), env, trim)

    def update_priorities(self, handles: ArrayLike | th.Tensor, td_errors: ArrayLike | th.Tensor) -> None:
        """Set the priorities of drawn rows. Rows evicted since are skipped, and with ``alpha=0`` all are."""
        self._batches_unweighted = 0
        if self.wants_td_errors:
            handles, td_errors = to_array(handles), to_array(td_errors)
            with self._engine_lock:
                self._engine.priorities.update(self._engine.queues.arrays, handles, td_errors)

    def transitions(self, label: Label) -> Batch[np.ndarray] | SequenceBatch[np.ndarray]:
        """A partition's contents, oldest first and unnormalized."""
        with self._engine_lock:
            choice = whole_partition(self._engine.queues, self._engine.layout, self._position(label))
            return gather(self._engine, choice, None, self.gamma, self.handle_timeout_termination, np.asarray)

    def priorities(self, label: Label) -> np.ndarray:
        """The priorities of :meth:`transitions`, before the exponent alpha."""
        with self._engine_lock:
            return self._engine.queues.leaves(self._position(label)) ** (1 / (self.alpha or 1))

    def replay_counts(self, label: Label) -> np.ndarray:
        """How often each row of :meth:`transitions` was drawn."""
        with self._engine_lock:
            queues = self._engine.queues
            return queues.arrays.records[queues.slots(self._position(label)), DRAWS].astype(np.int64)

    def stats(self) -> dict[Label, dict[str, Any]]:
        """For each label: ``stored`` and ``capacity`` in steps; ``arrivals``; its ``quota``; the rows
        ``sampled`` and their ``sampled_share``; over about the last 100 batches, its ``recent_share`` and its
        drawn rows' mean absolute ``td_error``, or ``None``; the mean ``age`` of its rows, in added
        transitions; and whether it is ``prioritized``, which takes an algorithm that has reported TD errors.
        """
        with self._engine_lock:
            rows, state = self._engine.queues.stats(), {"prioritized": self._engine.priorities.reports > 0}
        return {
            label: row | state | {"quota": quota}
            for (label, quota), row in zip(self.quotas.items(), rows, strict=True)
        }

    def _gather(self, choice: Choice, env: VecNormalize | None, trim: bool = False) -> Any:
        to_tensor: Convert = (
            th.from_numpy if self.device == _CPU else partial(th.as_tensor, device=self.device)
        )
        if self._overrides_helpers:
            to_tensor, env = self.to_torch, self._through_own_helpers(env)
        return gather(
            self._engine, choice, env, self._settings.gamma, self.handle_timeout_termination, to_tensor, trim
        )

    def _position(self, label: Label) -> int:
        if plain_label(label) not in self.labels:
            raise ValueError(
                f"Unknown label {label!r}.{suggestion(label, self.labels)} Use one of {self.labels}."
            )
        return self.labels.index(plain_label(label))

    def __getstate__(self) -> dict[str, Any]:
        with self._engine_lock:
            return saving.pack(self._to_state(), self, self._engine_lock)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        migrations.widen_records(state := saving.unpack(saved, self))
        self._from_state(state)
        if model := direct_caller(self, OffPolicyAlgorithm, "load_replay_buffer"):
            self._hold_actions(in_env_units=False)
            carry_over(self, model)  # SB3 would keep the saved size and envs.

    def _rebuild(self, **changes: Any) -> None:
        """Take another size, number of envs or storage, and keep the labels, priorities and statistics."""
        if changes.get("n_envs", self.n_envs) != self.n_envs:
            self.close_windows()
        state = self._to_state()
        state["arguments"] |= changes
        vars(self).clear()
        self._from_state(state)
        self._engine.evict_excess()

    def _to_state(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in _SB3_ARGUMENTS} | self._settings._asdict()
        arguments.update(buffer_size=self.buffer_size * self.n_envs, device=str(self.device))
        count = self._partitions.rule_partitions  # The demonstrations' share goes with the engine.
        quotas = dict(
            zip(self.labels[:count], self._engine.queues.arrays.quotas[:count].tolist(), strict=True)
        )
        partitions = {"rule": self.rule, "quotas": quotas, "capacities": self.capacities or "shared"}
        return {
            "arguments": arguments,
            "partitions": saving.dumps(partitions, owner=self),
            "has_demonstrations": self._has_demonstrations,
            "missing_demonstrations": self._missing_demonstrations,
            "track_td_errors": self.track_td_errors,
            "transposed": self._units.transposed,
            "engine": self._engine.state(),
            "subclass_attributes": {k: v for k, v in vars(self).items() if k not in self._own_attributes},
        }

    def _from_state(self, state: dict[str, Any]) -> None:
        partitions, global_random = saving.loads(state["partitions"], owner=self), np.random.get_state()
        partitions["demonstrations"] = STORED_ALREADY if state["has_demonstrations"] else None
        PartitionedReplayBuffer.__init__(self, **state["arguments"], **partitions)
        np.random.set_state(global_random)  # Copying a buffer must not change a seeded run.
        self._missing_demonstrations = state.get("missing_demonstrations")
        self.track_td_errors = state.get("track_td_errors", False)
        self._units.transposed |= state["transposed"]
        self._show_rule_the_envs_layout()
        try:
            self._engine.restore(state["engine"])
        except (ValueError, KeyError) as error:
            raise saving.damaged(error) from error
        vars(self).update(state["subclass_attributes"])

    def __deepcopy__(self, memo: dict[int, object]) -> "PartitionedReplayBuffer":
        callback: Any = caller(object, "_on_rollout_end")
        if any(kind.__name__ == "ParallelTrainCallback" for kind in type(callback).__mro__):
            # The Zoo copies to keep its threads apart, and would throw the priorities away.
            self.set_progress(max(1 - callback.model._current_progress_remaining, 0))
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        with self._engine_lock:
            twin._from_state(copy.deepcopy(self._to_state(), memo))
            # Copies made between the same two draws must not all repeat the next one.
            stream = self._engine.sampler.arrays.random_state.item()
            twin._engine.sampler.arrays.random_state[:] += self._copies[stream]
            self._copies = Counter({stream: self._copies[stream] + 1})
        return twin

    def __copy__(self) -> "PartitionedReplayBuffer":
        return copy.deepcopy(self)  # Two engines on one pool would overwrite each other's rows.


class PrioritizedReplayBuffer(PartitionedReplayBuffer):
    """Prioritized replay in one partition: Schaul's by default, or LAP with ``scheme="lap"``.

    It takes the keywords of :class:`PartitionedReplayBuffer`, except those about partitions.
    """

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
        scheme: PriorityFunction | str | None = None,
        **kwargs: Any,
    ) -> None:
        of_partitions = {"rule", "capacities", "bias_correction"} | (
            {"quotas"} if kwargs.get("demonstrations") is None else set()
        )
        if refused := sorted(kwargs.keys() & of_partitions):
            raise ValueError(
                f"PrioritizedReplayBuffer has one partition, so it takes no {' or '.join(refused)}. "
                "Use PartitionedReplayBuffer with alpha > 0."
            )
        keywords: dict[str, Any] = {"rule": "uniform", "scheme": scheme or "proportional", **kwargs}
        options = device, n_envs, optimize_memory_usage, handle_timeout_termination
        super().__init__(buffer_size, observation_space, action_space, *options, **keywords)
