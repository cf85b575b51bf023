# sb3_mrm.RecurrentDDQN. The blocks of CartPole and LunarLander are tuned.

default: &default
  policy: MlpGruPolicy
  n_envs: 4
  n_timesteps: 200000
  learning_rate: lin_0.002
  learning_starts: 1000
  train_freq: 4
  gradient_steps: 2
  sequence_length: 8
  burn_in: 4
  n_steps: 5
  target_update_interval: 256
  exploration_fraction: 0.2
  exploration_final_eps: 0.05
  policy_kwargs: "dict(net_arch=[128], encoder_arch=[128], optimizer_kwargs=dict(weight_decay=0.03))"

# Otherwise the class's defaults.
sb3_mrm/CartPoleNoVel-v1:
  policy: MlpGruPolicy
  n_envs: 2
  n_timesteps: 24000
  learning_rate: lin_0.004
  train_freq: 8
  exploration_fraction: 0.0833

sb3_mrm/LunarLanderNoVel-v3:
  policy: MlpGruPolicy
  n_envs: 16
  n_timesteps: 300000
  learning_rate: lin_0.002
  learning_starts: 2000
  buffer_size: 300000
  gamma: 0.995
  n_steps: 5
  train_freq: 2
  gradient_steps: 1
  target_update_interval: 640
  exploration_fraction: 0.15
  exploration_final_eps: 0.03
  policy_kwargs: {net_arch: [128], encoder_arch: [128], gru_hidden_size: 16, optimizer_kwargs: {weight_decay: 0.03}}

sb3_mrm/MountainCarNoVel-v0:
  <<: *default
  n_timesteps: 150000
  gamma: 0.98

sb3_mrm/AcrobotNoVel-v1:
  <<: *default
  n_timesteps: 100000
