"""A slow, obvious replay buffer made of lists."""

from dataclasses import dataclass, field


@dataclass
class Step:
    obs: int
    action: int
    reward: float
    next_obs: int
    terminated: bool
    truncated: bool
    label: int


@dataclass
class Record:
    before: list  # Burn-in steps.
    steps: list
    counted: int
    birth: int = 0
    priority: float = 1.0
    is_measured: bool = False


@dataclass
class Episode:
    steps: list = field(default_factory=list)
    next_start: int = 0


def label_of(first_action, summed_reward, step_label, truncated, partitions):
    """Depends on the first step, every step and the last step, so that a wrong window gets a wrong label."""
    return (first_action + int(summed_reward) + step_label + truncated) % partitions


class ListBuffer:
    def __init__(self, capacity, n_envs, quotas, capacities, n_steps, stride, burn_in):
        self.capacity, self.n_envs, self.quotas, self.capacities = capacity, n_envs, quotas, capacities
        self.stride, self.burn_in, self.span = stride, burn_in, stride + n_steps - 1
        self.shares = [quota / sum(quotas) for quota in quotas]
        self.reset()

    def set_quotas(self, quotas):
        """Shares of the space change only when a partition gets its first quota."""
        self.quotas = quotas
        first = [
            0 if share else quota / sum(quotas) for share, quota in zip(self.shares, quotas, strict=True)
        ]
        self.shares = [
            (share + new) / (1 + sum(first)) for share, new in zip(self.shares, first, strict=True)
        ]

    def reset(self):
        self.partitions = [[] for _ in self.quotas]
        self.episodes = [Episode() for _ in range(self.n_envs)]
        self.arrived = []
        self.answers = [20] + [0] * len(self.quotas)  # The label 0 has a head start.
        self.added = 0

    def add(self, steps):
        self.added += len(steps)
        for env, step in enumerate(steps):
            if self.episodes[env].steps and self.episodes[env].steps[-1].next_obs != step.obs:
                self.interrupt(env)
            episode = self.episodes[env]
            episode.steps.append(step)
            if step.terminated or step.truncated:
                self._end(env, step.truncated)
            elif len(episode.steps) - episode.next_start == self.span:
                self._file(self._window(episode, episode.next_start), truncated=False)
                episode.next_start += self.stride

    def interrupt(self, env):
        self._end(env, truncated=True)

    def open_windows(self, env):
        episode = self.episodes[env]
        return [
            self._window(episode, at) for at in range(episode.next_start, len(episode.steps), self.stride)
        ]

    def _end(self, env, truncated):
        for record in self.open_windows(env):
            self._file(record, truncated)
        self.episodes[env] = Episode()

    def _window(self, episode, start):
        steps = episode.steps[start : start + self.span]
        return Record(
            episode.steps[max(start - self.burn_in, 0) : start], steps, min(len(steps), self.stride)
        )

    def stored(self, label):
        return sum(record.counted for record in self.partitions[label])

    def _file(self, record, truncated):
        steps, labels = record.steps, range(len(self.quotas))
        total = sum(step.reward for step in steps)
        answers = [
            label_of(steps[0].action, total, step.label, truncated and step is steps[-1], len(labels))
            for step in reversed(steps)
        ]
        for answer in answers:
            self.answers[answer] += 1
        label = min(answers, key=self.answers.__getitem__)
        if self.capacities is not None:
            while self.partitions[label] and self.stored(label) + record.counted > self.capacities[label]:
                self.partitions[label].pop(0)
        else:
            while any(self.partitions) and sum(map(self.stored, labels)) + record.counted > self.capacity:
                excess = {
                    other: self.stored(other)
                    + record.counted * (other == label)
                    - self.shares[other] * self.capacity
                    for other in labels
                    if self.partitions[other]
                }
                self.partitions[max(excess, key=excess.get)].pop(0)
        record.birth = self.added
        record.priority = max(
            (each.priority for each in self.partitions[label] if each.is_measured), default=1.0
        )
        self.partitions[label].append(record)
        self.arrived.append(label)
