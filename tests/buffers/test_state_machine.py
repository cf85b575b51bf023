"""Random operations on every combination of features, against the list model."""

import itertools
import pickle
from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from sb3_mrm import PartitionedReplayBuffer
from tests.buffers.list_model import ListBuffer, Step, label_of
from tests.buffers.streams import ACTIONS, COUNTER, assert_references_add_up, assert_same, snapshot

GAMMA = 0.5
DICT = spaces.Dict({"counter": COUNTER, "low_byte": spaces.Box(0, 255, (3,), np.uint8)})
ENDINGS = ["go on"] * 7 + ["terminate", "time out", "jump"]


def quota_lists(count):
    return st.lists(st.integers(0, 4), min_size=count, max_size=count).filter(any)


class BufferAgainstLists(RuleBasedStateMachine):
    @initialize(
        n_envs=st.integers(1, 3),
        quotas=st.integers(1, 4).flatmap(quota_lists),
        rows=st.sampled_from([1, 2, 5, 12, 40]),
        fixed_capacities=st.booleans(),
        n_steps=st.integers(1, 4),
        sequence=st.sampled_from([(None, 0)] * 4 + [(1, 1), (3, 0), (3, 2), (4, 4)]),
        alpha=st.sampled_from([0, 0.5]),
        bias_correction=st.sampled_from([0, 0.5]),
        is_dict=st.booleans(),
        recency=st.sampled_from([0, 1.5]),
    )
    def build(
        self,
        n_envs,
        quotas,
        rows,
        fixed_capacities,
        n_steps,
        sequence,
        alpha,
        bias_correction,
        is_dict,
        recency,
    ):
        count, (length, burn_in) = len(quotas), sequence
        capacities = [n_envs * rows * (1 + label % 2) for label in range(count)] if fixed_capacities else None
        capacity = sum(capacities or [n_envs * rows])
        # Tiny first allocations, so that rings and pool have to grow.
        self.patches = [
            mock.patch("sb3_mrm.buffers.queues._SPARE_PAGES", 0),
            mock.patch("sb3_mrm.buffers.storage.plain._CHUNK_BYTES", 32),
        ]
        for patch in self.patches:
            patch.start()
        np.random.seed(0)
        self.buffer = PartitionedReplayBuffer(
            *(capacity, DICT if is_dict else COUNTER, ACTIONS, "cpu", n_envs),
            rule=lambda t: label_of(t.action, t.reward, t.info["label"], t.truncated, count),
            quotas=quotas,
            capacities=capacities,
            n_steps=n_steps,
            gamma=GAMMA,
            sequence_length=length,
            burn_in=burn_in,
            state_size=2 if length else 0,
            alpha=alpha,
            priority_offset=0.01,
            recency=recency,
            bias_correction=bias_correction,
        )
        self.model = ListBuffer(capacity, n_envs, quotas, capacities, n_steps, length or 1, burn_in)
        self.is_dict, self.new_obs = is_dict, itertools.count(1)
        self.current = [next(self.new_obs) for _ in range(n_envs)]
        self.drawn = []

    def teardown(self):
        for patch in getattr(self, "patches", []):
            patch.stop()

    def encode(self, numbers):
        counter = np.array(numbers, np.float32)[:, None]
        low_byte = (counter % 256).astype(np.uint8).repeat(3, axis=1)
        return {"counter": counter, "low_byte": low_byte} if self.is_dict else counter

    def decode(self, observations):
        counter = np.asarray(observations["counter"] if self.is_dict else observations)[..., 0]
        if self.is_dict:
            assert (np.asarray(observations["low_byte"]) == counter[..., None] % 256).all()
        return counter.astype(int)

    @rule(seed=st.integers(0, 2**16), count=st.integers(1, 25))
    def add(self, seed, count):
        random = np.random.default_rng(seed)
        for _ in range(count):
            steps = []
            for env, obs in enumerate(self.current):
                ending, next_obs = random.choice(ENDINGS), next(self.new_obs)
                action, reward, label = random.integers(4, size=3).tolist()
                steps.append(
                    Step(obs, action, reward, next_obs, ending == "terminate", ending == "time out", label)
                )
                self.current[env] = next_obs if ending == "go on" else next(self.new_obs)
            self.model.add(steps)
            self.buffer.add(
                self.encode([step.obs for step in steps]),
                self.encode([step.next_obs for step in steps]),
                np.array([step.action for step in steps]),
                np.array([step.reward for step in steps]),
                np.array([step.terminated or step.truncated for step in steps]),
                [{"TimeLimit.truncated": step.truncated, "label": step.label} for step in steps],
                np.array([[step.obs, -1] for step in steps]) if self.buffer.state_size else None,
            )

    def draw_from(self, buffer, size):
        return buffer.draw_sequences(size) if buffer.sequence_length else buffer.draw(size)

    def first_observations(self, batch):
        decoded = self.decode(batch.observations)
        return (decoded[self.buffer.burn_in] if self.buffer.sequence_length else decoded).tolist()

    @precondition(lambda self: self.model.added)
    @rule(size=st.integers(1, 20))
    def draw(self, size):
        model, batch = self.model, self.draw_from(self.buffer, size)
        stored = list(itertools.chain(*model.partitions))
        on_offer = stored or [record for env in range(model.n_envs) for record in model.open_windows(env)]
        by_obs = {record.steps[0].obs: record for record in on_offer}
        records = [by_obs[obs] for obs in self.first_observations(batch)]
        assert len(records) == size
        self.check_rows(batch, records)
        self.drawn.append((batch.handles, records))
        if not stored:
            assert (batch.weights == 1).all()
            return
        held = np.array([len(partition) for partition in model.partitions])
        drawable, rows = (
            held * (np.array(model.quotas) > 0),
            np.bincount(batch.partitions, minlength=len(held)),
        )
        if drawable.sum() >= size:
            assert (rows <= drawable).all()
        for record, partition in zip(records, batch.partitions, strict=True):
            assert any(record is other for other in model.partitions[partition])
        if not self.buffer.bias_correction:
            self.check_weights(batch, records)

    def check_weights(self, batch, records):
        alpha, partitions = self.buffer.alpha, self.model.partitions

        def mean_priority(records):
            recencies = [record.birth**self.buffer.recency for record in records]
            return np.average([record.priority**alpha for record in records], weights=recencies)

        odds = np.array(
            [
                record.priority**alpha / mean_priority(partitions[partition])
                for record, partition in zip(records, batch.partitions, strict=True)
            ]
        )
        weights = odds**-self.buffer.beta
        np.testing.assert_allclose(batch.weights[:, 0], weights / weights.max(), rtol=1e-5)

    @precondition(lambda self: self.drawn and self.buffer.prioritized)
    @rule(data=st.data())
    def update_a_batch_drawn_at_any_time(self, data):
        handles, records = data.draw(st.sampled_from(self.drawn))
        errors = data.draw(st.lists(st.floats(-100, 100), min_size=len(records), max_size=len(records)))
        self.buffer.update_priorities(handles, errors)
        for record, error in zip(records, errors, strict=True):
            record.priority, record.is_measured = abs(error) + 0.01, True

    @rule(data=st.data())
    def set_quotas(self, data):
        self.model.set_quotas(data.draw(quota_lists(len(self.model.quotas))))
        self.buffer.set_quotas(self.model.quotas)

    @rule()
    def close_windows(self):
        self.buffer.close_windows()
        for env in range(self.model.n_envs):
            self.model.interrupt(env)

    @precondition(lambda self: self.model.added > 40)
    @rule()
    def reset(self):
        self.buffer.reset()
        self.model.reset()

    @rule()
    def save_and_load(self):
        original, self.buffer = self.buffer, pickle.loads(pickle.dumps(self.buffer))
        assert_same(snapshot(self.buffer), snapshot(original))
        if self.model.added:
            assert_same(self.draw_from(self.buffer, 9), self.draw_from(original, 9))

    @invariant()
    def contents_match(self):
        assert_references_add_up(self.buffer)
        for label, stats in self.buffer.stats().items():
            records = self.model.partitions[label]
            self.check_rows(self.buffer.transitions(label), records)
            np.testing.assert_allclose(self.buffer.priorities(label), [record.priority for record in records])
            assert (stats["stored"], stats["arrivals"]) == (
                self.model.stored(label),
                self.model.arrived.count(label),
            )
            assert stats["age"] == pytest.approx(np.mean([self.model.added - r.birth for r in records] or 0))

    def n_step(self, steps):
        steps = steps[: self.buffer.n_steps]
        total = sum(GAMMA**ahead * step.reward for ahead, step in enumerate(steps))
        return total, steps[-1].terminated, GAMMA ** len(steps), steps[-1].next_obs

    def check_rows(self, batch, records):
        assert self.first_observations(batch) == [record.steps[0].obs for record in records]
        if self.buffer.sequence_length:
            self.check_sequences(batch, records)
            return
        columns = [
            column[:, 0].tolist() for column in (batch.actions, batch.rewards, batch.dones, batch.discounts)
        ]
        rows = zip(*columns, self.decode(batch.next_observations), strict=True)
        assert list(rows) == [(record.steps[0].action, *self.n_step(record.steps)) for record in records]

    def check_sequences(self, batch, records):
        burn_in, observations = self.buffer.burn_in, self.decode(batch.observations)
        for row, record in enumerate(records):
            steps = record.before + record.steps
            real = slice(burn_in - len(record.before), burn_in + len(record.steps))
            assert observations[real, row].tolist() == [step.obs for step in steps]
            assert batch.actions[real, row, 0].tolist() == [step.action for step in steps]
            assert batch.step_rewards[real, row].tolist() == [step.reward for step in steps]
            assert batch.states[row].tolist() == [steps[0].obs, -1]
            assert batch.burned_in[row] == bool(record.before)
            assert batch.mask[:, row].tolist() == [at < record.counted for at in range(len(batch.mask))]
            for at in range(record.counted):
                returns = [column[at, row].item() for column in (batch.rewards, batch.dones, batch.discounts)]
                bootstrap = observations[burn_in + int(batch.next_steps[at, row]), row]
                assert (*returns, bootstrap) == self.n_step(record.steps[at:])


TestBufferAgainstLists = BufferAgainstLists.TestCase
TestBufferAgainstLists.settings = settings(max_examples=200, stateful_step_count=25)
