# Table 7 of the MRM paper. Four steps of 32 and a target copy every 5 episodes are our reading.
env: sb3_mrm/MountainCarShaped-v0
conf: none
episodes: 1000
seeds: 30
metric: successes
references:
  paper SRM: {successes: 349.47}
  paper PER: {successes: 14.53}
  paper MRM: {successes: 494.87}
hyperparams:
  policy: MlpPolicy
  policy_kwargs: {net_arch: [256, 128, 64, 32]}
  weight_init: glorot
  loss: mse
  max_grad_norm: .inf
  learning_rate: 0.001
  gamma: 0.9
  buffer_size: 3000
  learning_starts: 1000
  train_freq: [1, episode]
  batch_size: 32
  gradient_steps: 4
  target_update_interval: [5, episode]
  exploration_initial_eps: 0.9
  exploration_final_eps: 0.01
  exploration_fraction: 0.5
arms:
  srm: {}
  per: &per
    replay_buffer_class: PrioritizedReplayBuffer
    replay_buffer_kwargs: {alpha: 0.8, priority_offset: 0.01}
  per-one-step: {<<: *per, batch_size: 128, gradient_steps: 1}
  mrm:
    replay_buffer_class: PartitionedReplayBuffer
    replay_buffer_kwargs: {rule: mountain_car}
