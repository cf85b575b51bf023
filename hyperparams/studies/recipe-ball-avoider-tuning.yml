# The equal tuning behind recipe-ball-avoider: the same changes to the block, with and without partitions.
env: sb3_mrm/BallAvoider-v0
episodes: 10000
seeds: 1
first_seed: 100
metric: successes
eval_episodes: 200
window: 500
hyperparams: {learning_rate: lin_0.002}
arms:
  recipe-start: {}
  recipe-rate-0.001: {learning_rate: lin_0.001}
  recipe-rate-0.004: {learning_rate: lin_0.004}
  recipe-rate-0.008: {learning_rate: lin_0.008}
  recipe-rate-0.016: {learning_rate: lin_0.016}
  recipe-gamma-0.85: {gamma: 0.85}
  recipe-gamma-0.95: {gamma: 0.95}
  recipe-n-steps-5: {n_steps: 5}
  recipe-target-30: {target_update_interval: [30, episode]}
  uniform-start: {replay_buffer_kwargs: {rule: uniform}}
  uniform-rate-0.001: {replay_buffer_kwargs: {rule: uniform}, learning_rate: lin_0.001}
  uniform-rate-0.004: {replay_buffer_kwargs: {rule: uniform}, learning_rate: lin_0.004}
  uniform-rate-0.008: {replay_buffer_kwargs: {rule: uniform}, learning_rate: lin_0.008}
  uniform-rate-0.016: {replay_buffer_kwargs: {rule: uniform}, learning_rate: lin_0.016}
  uniform-gamma-0.85: {replay_buffer_kwargs: {rule: uniform}, gamma: 0.85}
  uniform-gamma-0.95: {replay_buffer_kwargs: {rule: uniform}, gamma: 0.95}
  uniform-n-steps-5: {replay_buffer_kwargs: {rule: uniform}, n_steps: 5}
  uniform-target-30: {replay_buffer_kwargs: {rule: uniform}, target_update_interval: [30, episode]}
