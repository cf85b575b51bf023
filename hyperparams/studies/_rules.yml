# The blocks of the studies rules-*. They were chosen by how quickly uniform replay learns with them,
# without a run on Acrobot or LunarLander.

default: &dqn
  policy: MlpPolicy
  n_envs: 8
  normalize: true
  learning_rate: 0.002
  batch_size: 128
  buffer_size: 200000
  learning_starts: 1000
  gamma: 0.99
  n_steps: 5
  double_q: true
  loss: mse
  train_freq: 2
  target_update_interval: 320
  exploration_fraction: 0.2
  exploration_final_eps: 0.05
  policy_kwargs: {net_arch: [64, 64]}

# Each action is held for four steps, or no arm would find the goal within the budget.
MountainCar-v0:
  <<: *dqn
  gamma: 0.98
  n_steps: 3
  env_wrapper: [rl_zoo3.wrappers.FrameSkip: {skip: 4}]

# One-step targets, so that the values can be compared with the exact ones.
FrozenLake-v1:
  <<: *dqn
  normalize: false
  n_steps: 1
  learning_rate: lin_0.002
  target_update_interval: 160
  callback: [sb3_mrm.study.probes.ValueBias]

Pendulum-v1:
  policy: MlpPolicy
  n_envs: 4
  learning_rate: 0.004
  batch_size: 128
  gamma: 0.98
  tau: 0.03
  learning_starts: 400
  policy_kwargs: {net_arch: [64, 64]}
