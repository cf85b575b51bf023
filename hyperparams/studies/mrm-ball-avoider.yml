# Tables 8 and 9 of the MRM paper, with a network that fits a CPU. The layers, the learning rate and the
# ten steps of 64 are ours; mrm-ball-avoider-full has the paper's.
env: sb3_mrm/BallAvoider-v0
conf: none
episodes: 30000
seeds: 5
metric: successes
eval_episodes: 200
window: 500
references:
  paper SRM: {successes: 2.07}
  paper PER: {successes: 5.7}
  paper MRM3: {successes: 464.67}
  paper MRM12: {successes: 1161.93}
  blind baseline: {successes: 1068, final_return: 116}
hyperparams:
  policy: MlpPolicy
  policy_kwargs: {net_arch: [256, 128, 64]}
  weight_init: glorot
  loss: mse
  max_grad_norm: .inf
  learning_rate: 0.0003
  gamma: 0.9
  buffer_size: 30000
  learning_starts: 1000
  train_freq: [1, episode]
  batch_size: 64
  gradient_steps: 10
  target_update_interval: [5, episode]
  exploration_initial_eps: 0.3
  exploration_final_eps: 0.01
  exploration_fraction: 0.5
  callback: [sb3_mrm.study.probes.MixDistance]
arms:
  srm: {}
  per:
    replay_buffer_class: PrioritizedReplayBuffer
    replay_buffer_kwargs: {alpha: 0.8, priority_offset: 0.01}
  mrm3:
    replay_buffer_class: PartitionedReplayBuffer
    replay_buffer_kwargs: {rule: ball_avoider_3}
  mrm12:
    replay_buffer_class: PartitionedReplayBuffer
    replay_buffer_kwargs: {rule: ball_avoider_12}
