# The GRU paper's comparison, plus frame stacking. The networks are the paper's; it states no other
# settings. Every arm takes the same number of updates, each on 256 steps.
env: LunarLander-v3
conf: none
steps: 200000
seeds: 3
baseline: dense-no-velocity
eval_every: 40000
curve_episodes: 5
hyperparams:
  n_envs: 32
  normalize: true
  double_q: true
  loss: mse
  learning_rate: lin_0.003
  gamma: 0.99
  n_steps: 5
  buffer_size: 200000
  learning_starts: 1000
  train_freq: 1
  gradient_steps: 1
  target_update_interval: 320
  exploration_fraction: 0.2
  exploration_final_eps: 0.05
arms:
  dense: &dense
    algo: mrm_dqn
    batch_size: 256
    policy_kwargs: {net_arch: [128, 128, 128]}
  gru: &gru
    algo: recurrent_ddqn
    batch_size: 32
    sequence_length: 8
    burn_in: 2
    q_lambda: 0
    scale_rewards: false
    policy_kwargs: &paper
      encoder_arch: [16]
      gru_hidden_size: 16
      net_arch: [128, 128, 128]
      previous_action: false
      differences: false
      scale_inputs: false
      skip_connection: false
      layer_norm: false
      dueling: false
      longest_memory: null
      optimizer_kwargs: {weight_decay: 0}
  dense-no-velocity: {<<: *dense, env: sb3_mrm/LunarLanderNoVel-v3}
  gru-no-velocity:
    <<: *gru
    env: sb3_mrm/LunarLanderNoVel-v3
    policy_kwargs: {<<: *paper, encoder_arch: [10], gru_hidden_size: 10}
  stacked-no-velocity:
    <<: *dense
    env: sb3_mrm/LunarLanderNoVel-v3
    env_wrapper: [gymnasium.wrappers.FrameStackObservation: {stack_size: 4}]
