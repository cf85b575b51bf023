# sb3_mrm.DQN with partitioned replay. The studies classic, minatar and recipe-* measure these blocks,
# except the default and those of the envs without velocities.

default: &default
  policy: MlpPolicy
  n_timesteps: 100000
  learning_rate: lin_0.002
  batch_size: 128
  buffer_size: 100000
  learning_starts: 1000
  gamma: 0.99
  n_steps: 5
  double_q: true
  train_freq: 8
  gradient_steps: 1
  target_update_interval: 500
  exploration_fraction: 0.1
  exploration_final_eps: 0.02
  policy_kwargs: {net_arch: [128, 128], layer_norm: true}
  replay_buffer_class: PartitionedReplayBuffer

sb3_mrm/BallAvoiderRelative-v0:
  policy: MlpPolicy
  n_envs: 64
  n_timesteps: 1600000
  augment: sb3_mrm.dqn.symmetries.mirror
  learning_rate: lin_0.002
  batch_size: 256
  buffer_size: 1000000
  learning_starts: 5000
  gamma: 0.96
  n_steps: 3
  double_q: true
  loss: mse
  train_freq: 1
  target_update_interval: 6400
  exploration_fraction: 0.05
  exploration_final_eps: 0.08
  policy_kwargs: >-
    dict(net_arch=[128, 64],
    features_extractor_class=get_class_by_name('sb3_mrm.dqn.closeness.ClosenessExtractor'))
  replay_buffer_class: PartitionedReplayBuffer
  replay_buffer_kwargs: {rule: ball_avoider_3, quotas: {wall: 1, ball: 4, other: 11}, capacities: shared}

# Collisions are too few to learn each ball's place in the observation apart, hence the shuffling.
sb3_mrm/BallAvoider-v0:
  policy: MlpPolicy
  n_envs: 32
  n_timesteps: 6000000
  env_wrapper: [sb3_mrm.envs.ScaleObservation: {units: [70, 70, 20, 20]}]
  augment: sb3_mrm.dqn.symmetries.mirror_and_shuffle
  learning_rate: lin_0.004
  batch_size: 256
  buffer_size: 1000000
  learning_starts: 2000
  gamma: 0.9
  n_steps: 3
  loss: mse
  train_freq: [1, episode]
  gradient_steps: 2
  target_update_interval: [100, episode]
  exploration_fraction: 0.05
  exploration_final_eps: 0.005
  policy_kwargs: {net_arch: [128, 128]}
  replay_buffer_class: PartitionedReplayBuffer
  replay_buffer_kwargs: {rule: ball_avoider_3, quotas: {wall: 1, ball: 6, other: 9}, capacities: shared}

sb3_mrm/Catch-v0:
  policy: MlpPolicy
  n_timesteps: 3600
  learning_rate: lin_0.003
  batch_size: 64
  buffer_size: 10000
  learning_starts: 100
  gamma: 0.9
  loss: mse
  train_freq: 1
  target_update_interval: 20
  exploration_fraction: 0.4
  exploration_final_eps: 0.3
  policy_kwargs: {net_arch: [64, 64]}
  replay_buffer_class: PartitionedReplayBuffer
  replay_buffer_kwargs: {rule: outcome}

# Without the symmetry, some seeds settle on drifting off one side.
CartPole-v1:
  <<: *default
  n_envs: 8
  n_timesteps: 120000
  env_wrapper: [sb3_mrm.envs.ScaleObservation: {units: [1, 1, 0.07, 0.7]}]
  augment: sb3_mrm.dqn.symmetries.reverse
  learning_starts: 500
  n_steps: 8
  loss: mse
  train_freq: 2
  target_update_interval: 200
  exploration_fraction: 0.05
  exploration_final_eps: 0.05
  policy_kwargs: {net_arch: [64, 64]}
  replay_buffer_kwargs: {rule: outcome}

MountainCar-v0:
  <<: *default
  n_envs: 8
  n_timesteps: 120000
  env_wrapper: [sb3_mrm.envs.ScaleObservation: {units: [0.3, 0.01]}]
  learning_rate: lin_0.001
  batch_size: 64
  gamma: 0.98
  n_steps: 3
  loss: mse
  train_freq: 1
  target_update_interval: 600
  exploration_fraction: 0.02
  exploration_final_eps: 0.01

# With more exploration the agent settles on a slower swing. Without layer norm, some seeds never find the goal.
Acrobot-v1:
  <<: *default
  n_envs: 8
  n_timesteps: 200000
  augment: sb3_mrm.dqn.symmetries.mirror_acrobot
  buffer_size: 200000
  n_steps: 1
  loss: mse
  train_freq: 4
  gradient_steps: 4
  target_update_interval: 250
  exploration_fraction: 0.05
  exploration_initial_eps: 0.3
  exploration_final_eps: 0.01
  policy_kwargs: {net_arch: [64, 64, 64], dueling: true, layer_norm: true}

LunarLander-v3:
  <<: *default
  n_envs: 16
  n_timesteps: 240000
  buffer_size: 200000
  learning_starts: 2000
  gamma: 0.995
  train_freq: 1
  target_update_interval: 800

sb3_mrm/MountainCarShaped-v0:
  policy: MlpPolicy
  n_envs: 8
  n_timesteps: 140000
  env_wrapper: [sb3_mrm.envs.ScaleObservation: {units: [0.9, 0.07]}]
  learning_rate: lin_0.002
  batch_size: 128
  buffer_size: 50000
  learning_starts: 1000
  gamma: 0.95
  n_steps: 5
  double_q: true
  train_freq: 2
  target_update_interval: 200
  exploration_fraction: 0.05
  exploration_final_eps: 0.01
  policy_kwargs: {net_arch: [64, 64]}
  replay_buffer_class: PartitionedReplayBuffer
  replay_buffer_kwargs: {rule: mountain_car}

# One setting for all five games, tuned on Asterix-v0 and Seaquest-v0.
MinAtar/Asterix-v0: &minatar
  policy: CnnPolicy
  n_envs: 40
  n_timesteps: 1000000
  learning_rate: lin_0.005
  batch_size: 64
  buffer_size: 500000
  learning_starts: 2000
  gamma: 0.99
  n_steps: 3
  loss: hl_gauss
  value_range: [-1, 23]
  n_atoms: 48
  train_freq: 1
  target_update_interval: 640
  exploration_fraction: 0.03
  exploration_final_eps: 0.002
  policy_kwargs:
    layer_norm: true
    features_extractor_kwargs: {pooled_filters: 32}
    optimizer_kwargs: {weight_decay: 0.1, decoupled_weight_decay: true}
  replay_buffer_class: PartitionedReplayBuffer
MinAtar/Breakout-v0: *minatar
MinAtar/Freeway-v0: *minatar
MinAtar/Seaquest-v0: *minatar
MinAtar/SpaceInvaders-v0: *minatar
MinAtar/Asterix-v1: *minatar
MinAtar/Breakout-v1: *minatar
MinAtar/Freeway-v1: *minatar
MinAtar/Seaquest-v1: *minatar
MinAtar/SpaceInvaders-v1: *minatar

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
