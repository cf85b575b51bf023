# The block of hyperparams/mrm_dqn.yml, with its partitions and without.
env: sb3_mrm/BallAvoiderRelative-v0
seeds: 3
metric: final_success_rate
eval_episodes: 1000
window: 500
references: {blind baseline: {final_success_rate: 0.036, final_return: 116}}
arms:
  uniform: {replay_buffer_kwargs: {rule: uniform}}
  recipe: {}
