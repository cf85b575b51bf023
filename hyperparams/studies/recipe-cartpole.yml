# The block of hyperparams/mrm_dqn.yml, tuned further for a budget in episodes, with partitions and without.
env: CartPole-v1
episodes: 1000
seeds: 10
metric: successes
success_return: 500
references: {paper's best: {successes: 157.97}}
hyperparams:
  gamma: 0.98
  train_freq: [1, episode]
  gradient_steps: 16
  target_update_interval: [2, episode]
  exploration_final_eps: 0.01
arms:
  uniform: {replay_buffer_kwargs: {rule: uniform}}
  recipe: {}
