# One task of the comparison of rules that need no knowledge of the task.
env: MountainCar-v0
conf: _rules.yml
steps: 24000
seeds: 10
metric: auc
eval_every: 1500
curve_episodes: 10
eval_episodes: 10
arms:
  uniform: {}
  auto: {replay_buffer_class: PartitionedReplayBuffer}
  outcome: {seeds: 5, replay_buffer_class: PartitionedReplayBuffer, replay_buffer_kwargs: {rule: outcome}}
  per: {seeds: 5, replay_buffer_class: PrioritizedReplayBuffer}
