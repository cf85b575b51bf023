# sb3-contrib's QR-DQN with a small network: the default buffer, with its priorities and without.
env: CartPole-v1
algo: qrdqn
conf: none
steps: 48000
seeds: 8
metric: auc
eval_episodes: 5
hyperparams:
  policy: MlpPolicy
  n_envs: 8
  learning_rate: lin_0.002
  batch_size: 64
  buffer_size: 50000
  learning_starts: 1000
  train_freq: 1
  target_update_interval: 400
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  policy_kwargs: {net_arch: [64, 64], n_quantiles: 10}
arms:
  uniform: {}
  no-priorities: {replay_buffer_class: PartitionedReplayBuffer, replay_buffer_kwargs: {alpha: 0}}
  default: {replay_buffer_class: PartitionedReplayBuffer}
rivals: {default: [no-priorities]}
