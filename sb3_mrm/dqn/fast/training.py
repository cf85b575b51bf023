"""The algorithms' ``train()``, with direct draws and passes, and one target pass for several batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm.buffers import PartitionedReplayBuffer
from sb3_mrm.buffers.masked_batches import masks_of
from sb3_mrm.dqn import categorical, replay
from sb3_mrm.dqn.fast.graphs import Graphs
from sb3_mrm.dqn.fast.guard import Guard, is_library_code
from sb3_mrm.dqn.fast.networks import QFunction, runs_stock_code, watched_noisy_layers
from sb3_mrm.dqn.fast.update import LossFunction, Updater, steps_only_the_network
from sb3_mrm.dqn.losses import check_loss, find_loss, greedy_values, huber, mse, td_loss, td_targets
from sb3_mrm.dqn.policies.layers import DrawingNoise
from sb3_mrm.dqn.replay import Minibatch

if TYPE_CHECKING:
    from sb3_mrm.dqn import DQN

# The arguments of a step's loss function, before the unclipping, and the handles of its rows.
Steps = Iterator[tuple[tuple[Any, ...], np.ndarray | None]]

# The kernels behind `torch.nn.functional`, whose argument checks cost more than a small batch's loss.
_MEAN_LOSSES: dict[Callable, str] = {huber: "smooth_l1_loss", mse: "mse_loss"}
_MEAN = 1  # their code for that reduction
# Limits on one pass of the target network, which should stay in the processor's cache.
_MAX_ROWS = 512
_MAX_OBSERVATION_ENTRIES = 2**17


class Training(ABC):
    """Gradient steps on networks that have no hooks."""

    _fixed_loss: Callable | None = None
    latest_step: tuple[tuple[Any, ...], Any]  # what its loss function was given, and the TD errors

    def __init__(self, guard: Guard, model: "DQN", loss_function: LossFunction) -> None:
        self._model = model
        self._is_categorical = guard.attribute(model, "_is_categorical")
        self._online, self._target = (
            QFunction(guard, each, self._is_categorical) for each in (model.q_net, model.q_net_target)
        )
        noisy = watched_noisy_layers(guard, model.q_net, model.q_net_target)
        self._drawing_noise: Callable[[], AbstractContextManager] = (
            partial(DrawingNoise, noisy) if noisy else nullcontext
        )
        self._updater = Updater(guard, model, self._online, loss_function)
        # Targets are computed ahead only where no step moves them, and no row affects another.
        target = model.q_net_target
        is_flat = type(target.features_extractor) is FlattenExtractor
        is_row_wise = self._target.is_perceptron or (is_flat and runs_stock_code(guard, target))
        is_apart = set(self._online.parameters).isdisjoint(self._target.parameters)
        is_steady = not (noisy or self._is_categorical)  # noise is drawn in turn, and atoms may move
        self._may_draw_ahead = self._updater.is_fused and is_row_wise and is_apart and is_steady

    @classmethod
    def of(cls, guard: Guard, model: "DQN") -> Self | None:
        applies = (
            all(guard.is_unhooked(guard.attribute(model, name)) for name in ("q_net", "q_net_target"))
            and steps_only_the_network(guard, model)
            and guard.is_stock(model.policy, "set_training_mode")
        )
        return cls(guard, model) if applies else None  # type: ignore[call-arg]

    def train(self, buffer: ReplayBuffer, gradient_steps: int, batch_size: int) -> float:
        """Return the sum of the steps' losses."""
        model = self._model
        total_loss: th.Tensor | float = 0.0
        unclipping = getattr(buffer, "unclipping", None)
        if unclipping is not None and (self._updater.is_compiled or self._online.is_recordable):
            unclipping = th.full((), unclipping, device=model.device)  # a number would be built in
        at_once = self._batches_at_once(buffer, batch_size) if gradient_steps > 1 else 1
        for done in range(0, gradient_steps, at_once):
            steps = self._steps(buffer, batch_size, min(at_once, gradient_steps - done))
            for index, (arguments, handles) in enumerate(steps):
                self._online.set_training_mode(True)
                with self._drawing_noise():
                    loss, errors = self._updater.step(
                        (*arguments, unclipping), model.max_grad_norm, self._fixed_loss, is_next=index > 0
                    )
                total_loss += loss
                if handles is not None:
                    buffer.update_priorities(handles, errors.clone())  # type: ignore[attr-defined, union-attr]
                self.latest_step = arguments, errors
        self._updater.finish()
        self._online.set_training_mode(False)
        return check_loss(float(total_loss))

    def _batches_at_once(self, buffer: ReplayBuffer, batch_size: int) -> int:
        """Batches can be drawn ahead only if no step between them could change them or their targets."""
        is_fixed = self._model._shortcut(_stock_draw, buffer) and not getattr(
            buffer, "wants_td_errors", False
        )
        if not (is_fixed and self._may_draw_ahead) or self._target.network.training:
            return 1
        rows = _MAX_OBSERVATION_ENTRIES // spaces.flatdim(buffer.observation_space)
        return max(min(_MAX_ROWS, rows) // batch_size, 1)

    @abstractmethod
    def _steps(self, buffer: Any, batch_size: int, count: int) -> Steps:
        """Draw ``count`` batches, and yield each after the previous one's step was taken."""


class TransitionTraining(Training):
    def __init__(self, guard: Guard, model: "DQN") -> None:
        super().__init__(guard, model, self._categorical_loss if model._is_categorical else self._loss)
        if self._is_categorical:
            self._fixed_loss, self._graphs = categorical.cross_entropy, Graphs()
            return
        self._row_loss = find_loss(guard.attribute(model, "loss"))
        if self._row_loss in (huber, mse):
            self._fixed_loss = getattr(th._C._nn, _MEAN_LOSSES[self._row_loss])

    @classmethod
    def of(cls, guard: Guard, model: "DQN") -> Self | None:
        is_stock = guard.is_stock(model, "_regression_loss", "_categorical_loss", "_at_next_observations")
        return super().of(guard, model) if is_stock else None

    def _steps(self, buffer: ReplayBuffer, batch_size: int, count: int) -> Steps:
        model = self._model
        draw, env = model._shortcut(_stock_draw, buffer) or replay.sample, model._vec_normalize_env
        if count > 1 and draw is _sample_uniformly and buffer.n_envs == 1 and model.augment is None:
            batches = [draw(buffer, batch_size * count, env, model.gamma)]  # in one env, the same rows
        else:
            batches = [model._augmented(draw(buffer, batch_size, env, model.gamma)) for _ in range(count)]
        rows = (
            Minibatch(*(_join(list(field)) for field in zip(*batches, strict=True)))
            if batches[1:]
            else batches[0]
        )
        if count == 1:
            with self._drawing_noise():
                arguments = self._step_on(rows, self._target.detached(rows.next_observations))
            yield arguments, rows.handles
            return
        target_q = self._target.detached(rows.next_observations)
        if model.double_q:  # each step changes the next one's targets
            for batch, part in zip(_split(rows, count), target_q.chunk(count), strict=True):
                yield self._step_on(Minibatch(*batch), part), None
        else:
            for arguments in _split(self._step_on(rows, target_q), count):
                yield arguments, None

    def _step_on(self, batch: Minibatch, target_q: th.Tensor) -> tuple[Any, ...]:
        online_q = None
        if self._model.double_q:
            self._online.set_training_mode(False)
            online_q = self._online.detached(batch.next_observations)
        if self._is_categorical:
            targets, probabilities = categorical.target_distributions(
                self._model, batch, target_q, online_q, self._replayed
            )
            return batch.observations, batch.actions, targets, probabilities, batch.weights
        next_values = greedy_values(target_q, online_q, batch.next_masks)
        targets = td_targets(batch.rewards, batch.dones, batch.discounts, next_values)
        return batch.observations, batch.actions, targets, batch.weights

    def _replayed(self, function: Callable[..., Any], *tensors: th.Tensor | None) -> Any:
        """Call a pure function of tensors, whose next call may overwrite its result."""
        weights = self._online.parameters[:1]  # it reads none, but they tell the device
        return (
            self._graphs.call(function, tensors, weights, function)
            if weights[0].is_cpu
            else function(*tensors)
        )

    def _loss(
        self,
        observations: PyTorchObs,
        actions: th.Tensor,
        targets: th.Tensor,
        weights: th.Tensor | None,
        unclipping: th.Tensor | float | None,
    ) -> tuple[th.Tensor, th.Tensor | None]:
        values = self._online(observations).gather(1, actions)
        errors = targets - values.detach()
        if self._fixed_loss and weights is None and unclipping is None:
            return self._fixed_loss(values, targets, _MEAN), errors
        return td_loss(self._row_loss, values, targets, weights, unclipping), errors

    def _categorical_loss(
        self,
        observations: PyTorchObs,
        actions: th.Tensor,
        targets: th.Tensor,
        probabilities: th.Tensor,
        weights: th.Tensor | None,
        _unclipping: object,
    ) -> tuple[th.Tensor, th.Tensor | None]:
        atoms = self._online.network.get_parameter("atoms")
        loss, values = categorical.cross_entropy(
            self._online(observations), actions, probabilities, weights, atoms
        )
        return loss, targets - values

    def latest_errors(self) -> tuple[th.Tensor, th.Tensor]:
        """Return the targets and the TD errors of the latest step."""
        arguments, errors = self.latest_step
        return arguments[2], errors


def _join(parts: list[Any]) -> Any:
    """Concatenate tensors or dicts of them. Anything else is the same in all parts."""
    if isinstance(parts[0], dict):
        return {key: _join([part[key] for part in parts]) for key in parts[0]}
    return th.cat(parts) if isinstance(parts[0], th.Tensor) else parts[0]


def _split(fields: Iterable[Any], count: int) -> Iterator[tuple[Any, ...]]:
    """Undo :func:`_join` for each field, and yield the fields of one part after another."""

    def parts_of(field: Any) -> Iterable[Any]:
        if isinstance(field, dict):
            return [dict(zip(field, parts, strict=True)) for parts in _split(field.values(), count)]
        return field.chunk(count) if isinstance(field, th.Tensor) else [field] * count

    return zip(*map(parts_of, fields), strict=True)


def copy_to_target(guard: Guard, model: "DQN") -> Callable[[float], object] | None:
    """``polyak_update`` of the target network's parameters, in one call."""
    networks = [guard.attribute(model, name) for name in ("q_net_target", "q_net")]
    if not all(map(guard.is_unhooked, networks)):
        return None
    parameters = (list(each.parameters()) for each in networks)
    return th.no_grad()(partial(th._foreach_lerp_, *parameters))


def _stock_draw(guard: Guard, buffer: ReplayBuffer) -> Callable[..., Minibatch] | None:
    """The quickest equal of ``replay.sample``, for a buffer that samples as its stock class does."""
    if not guard.is_stock(buffer, "sample", "_get_samples", "to_torch"):
        return None
    if not is_library_code(guard.attribute(BaseBuffer, "sample")):  # SB3's buffers call it through super()
        return None
    if isinstance(buffer, PartitionedReplayBuffer):
        return _draw_from_ours if guard.is_stock(buffer, "draw", "draw_sequences") else None
    is_usual = type(buffer) is ReplayBuffer and guard.is_stock(buffer, "_normalize_obs", "_normalize_reward")
    return _sample_uniformly if is_usual and not buffer.optimize_memory_usage else replay.sample


def _draw_from_ours(
    buffer: PartitionedReplayBuffer, n: int, env: VecNormalize | None, gamma: float
) -> Minibatch:
    batch = buffer.draw(n, env)
    weights = batch.weights if buffer.weighted else None
    handles = batch.handles if buffer.wants_td_errors else None
    discounts = gamma if batch.discounts is None else batch.discounts
    rows = batch.observations, batch.actions.long(), *batch[2:5]
    return Minibatch(*rows, discounts, weights, handles, masks_of(batch))


def _sample_uniformly(buffer: ReplayBuffer, n: int, env: VecNormalize | None, gamma: float) -> Minibatch:
    """SB3's rows from SB3's random numbers, without its two-axis indexing and second copy."""
    if env is not None:
        return replay.sample(buffer, n, env, gamma)
    size = np.array([n])  # NumPy multiplies it out, which takes longer for a number
    rows = np.random.randint(0, buffer.size(), size)
    if buffer.n_envs > 1:
        rows = rows * buffer.n_envs + np.random.randint(0, buffer.n_envs, size)
    shape, column = (-1, *buffer.observations.shape[2:]), rows[:, None]
    dones = buffer.dones.take(column)
    arrays = (
        buffer.observations.reshape(shape).take(rows, 0),
        buffer.actions.take(column).astype(np.int64, copy=False),
        buffer.next_observations.reshape(shape).take(rows, 0),
        dones - dones * buffer.timeouts.take(column),
        buffer.rewards.take(column),
    )
    to_tensor = th.from_numpy if buffer.device.type == "cpu" else partial(th.as_tensor, device=buffer.device)
    return Minibatch(*map(to_tensor, arrays), gamma)  # type: ignore[call-arg, arg-type]
