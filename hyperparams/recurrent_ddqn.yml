# sb3_mrm.RecurrentDDQN. The blocks of POPGym, CartPole and LunarLander are tuned.

# The class's scheme, with fewer and larger updates.
default:
  policy: MlpGruPolicy
  n_envs: 8
  n_timesteps: 200000
  learning_rate: lin_0.003
  batch_size: 16
  train_freq: 4

# These need --gym-packages popgym. The target network is copied before each update, which saves its pass.
popgym-RepeatFirstEasy-v0: &popgym
  policy: MlpGruPolicy
  n_envs: 32
  n_timesteps: 500000
  learning_rate: lin_0.003
  gamma: 0.96
  q_lambda: 0.7
  batch_size: 16
  train_freq: 4
  target_update_interval: 128
popgym-RepeatFirstMedium-v0: *popgym
popgym-RepeatPreviousEasy-v0: *popgym
popgym-RepeatPreviousMedium-v0: *popgym
popgym-NoisyPositionOnlyCartPoleMedium-v0: *popgym

# It needs --gym-packages minigrid.
MiniGrid-MemoryS7-v0:
  <<: *popgym
  env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]

# A missing velocity needs a memory of one step, so the rest use short sequences and n-step returns.
sb3_mrm/CartPoleNoVel-v1:
  policy: MlpGruPolicy
  n_envs: 2
  n_timesteps: 24000
  learning_rate: lin_0.004
  batch_size: 64
  sequence_length: 4
  burn_in: 2
  n_steps: 8
  train_freq: 8
  gradient_steps: 3
  exploration_fraction: 0.0833
  exploration_final_eps: 0.15
  policy_kwargs:
    <<: &short_memory {gru_hidden_size: 32, layer_norm: false, dueling: false, longest_memory: null}
    optimizer_kwargs: {weight_decay: 0.3}

sb3_mrm/LunarLanderNoVel-v3:
  policy: MlpGruPolicy
  n_envs: 16
  n_timesteps: 300000
  learning_rate: lin_0.002
  learning_starts: 2000
  buffer_size: 300000
  batch_size: 64
  sequence_length: 4
  burn_in: 2
  gamma: 0.995
  n_steps: 5
  train_freq: 2
  gradient_steps: 1
  target_update_interval: 640
  exploration_fraction: 0.15
  exploration_final_eps: 0.03
  policy_kwargs:
    <<: &wide {<<: *short_memory, net_arch: [128], encoder_arch: [128], optimizer_kwargs: {weight_decay: 0.03}}
    gru_hidden_size: 16

sb3_mrm/AcrobotNoVel-v1: &acrobot
  policy: MlpGruPolicy
  n_envs: 4
  n_timesteps: 100000
  learning_rate: lin_0.002
  learning_starts: 1000
  batch_size: 64
  sequence_length: 8
  burn_in: 4
  n_steps: 5
  train_freq: 4
  gradient_steps: 2
  target_update_interval: 256
  exploration_fraction: 0.2
  policy_kwargs: *wide

sb3_mrm/MountainCarNoVel-v0:
  <<: *acrobot
  n_timesteps: 150000
  gamma: 0.98
