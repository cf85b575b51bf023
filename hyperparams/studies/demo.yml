# SB3's own DQN on Ball Avoider, with SB3's buffer and with ours, which is given no arguments.
env: sb3_mrm/BallAvoiderRelative-v0
algo: dqn
conf: none
steps: 320000
seeds: 5
metric: successes
eval_episodes: 50
window: 100
references: {blind baseline: 116}
gif: true
hyperparams:
  policy: MlpPolicy
  n_envs: 16
  learning_rate: lin_0.002
  batch_size: 128
  buffer_size: 200000
  learning_starts: 2000
  gamma: 0.95
  train_freq: 1
  target_update_interval: 2000
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  policy_kwargs: {net_arch: [64, 64]}
arms:
  uniform: {}
  default: {replay_buffer_class: PartitionedReplayBuffer}
