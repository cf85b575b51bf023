# The block of hyperparams/mrm_dqn.yml, with its partitions and without.
env: sb3_mrm/Catch-v0
episodes: 400
seeds: 10
metric: episodes_to_threshold
eval_every: 10
eval_starts: {fruit: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], basket: [1, 2, 3, 4, 5, 6, 7, 8]}
arms:
  uniform: {replay_buffer_kwargs: {rule: uniform}}
  recipe: {}
