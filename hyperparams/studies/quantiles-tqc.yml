# sb3-contrib's TQC with small networks: the default buffer, with its priorities and without.
env: Pendulum-v1
algo: tqc
conf: none
steps: 12000
seeds: 6
metric: auc
eval_episodes: 10
hyperparams:
  policy: MlpPolicy
  n_envs: 4
  learning_rate: 0.004
  batch_size: 64
  buffer_size: 12000
  learning_starts: 400
  gamma: 0.98
  tau: 0.02
  top_quantiles_to_drop_per_net: 1
  policy_kwargs: {net_arch: [64, 64], n_quantiles: 10}
arms:
  uniform: {}
  no-priorities: {replay_buffer_class: PartitionedReplayBuffer, replay_buffer_kwargs: {alpha: 0}}
  default: {replay_buffer_class: PartitionedReplayBuffer}
rivals: {default: [no-priorities]}
