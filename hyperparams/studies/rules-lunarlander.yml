# One task of the comparison of rules that need no knowledge of the task.
env: LunarLander-v3
conf: _rules.yml
steps: 100000
seeds: 10
metric: auc
eval_every: 10000
curve_episodes: 5
eval_episodes: 5
arms:
  uniform: {}
  auto: {replay_buffer_class: PartitionedReplayBuffer}
  outcome: {seeds: 5, replay_buffer_class: PartitionedReplayBuffer, replay_buffer_kwargs: {rule: outcome}}
  per: {seeds: 5, replay_buffer_class: PrioritizedReplayBuffer}
