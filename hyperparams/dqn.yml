# Stock DQN with partitioned replay. The unmodified Zoo reads this file too, so numbers are written
# in full and the buffer's class is an expression.

default: &default
  policy: MlpPolicy
  n_timesteps: 100000
  learning_rate: 0.0005
  batch_size: 128
  buffer_size: 100000
  learning_starts: 1000
  gamma: 0.99
  train_freq: 4
  gradient_steps: 1
  target_update_interval: 500
  exploration_fraction: 0.2
  exploration_final_eps: 0.05
  policy_kwargs: {net_arch: [128, 128]}
  replay_buffer_class: "get_class_by_name('sb3_mrm.PartitionedReplayBuffer')"

sb3_mrm/BallAvoiderRelative-v0: &ball_avoider
  <<: *default
  n_timesteps: 300000
  gamma: 0.95
  target_update_interval: 1000
  exploration_final_eps: 0.01
  replay_buffer_kwargs: {rule: ball_avoider_3, n_steps: 3, gamma: 0.95}

sb3_mrm/BallAvoider-v0:
  <<: *ball_avoider
  normalize: {norm_obs: true, norm_reward: false}
  policy_kwargs: {net_arch: [256, 128, 64]}

sb3_mrm/Catch-v0:
  <<: *default
  n_timesteps: 10000
  learning_rate: 0.001
  batch_size: 64
  buffer_size: 10000
  learning_starts: 200
  gamma: 0.9
  train_freq: 1
  target_update_interval: 100
  exploration_final_eps: 0.01
  replay_buffer_kwargs: {rule: outcome}

sb3_mrm/MountainCarShaped-v0:
  <<: *default
  learning_rate: 0.001
  buffer_size: 10000
  gamma: 0.9
  exploration_final_eps: 0.01
  normalize: {norm_obs: true, norm_reward: false}
  replay_buffer_kwargs: {rule: mountain_car}

# Stacked frames stand in for the missing velocities.
sb3_mrm/CartPoleNoVel-v1: &stacked
  <<: *default
  env_wrapper: [gymnasium.wrappers.FrameStackObservation: {stack_size: 4}]
  normalize: {norm_obs: true, norm_reward: false}

sb3_mrm/AcrobotNoVel-v1: *stacked

sb3_mrm/MountainCarNoVel-v0:
  <<: *stacked
  n_timesteps: 300000

sb3_mrm/LunarLanderNoVel-v3:
  <<: *stacked
  n_timesteps: 500000
