# The block of hyperparams/mrm_dqn.yml, with its partitions and without.
env: sb3_mrm/MountainCarShaped-v0
episodes: 1000
seeds: 10
metric: successes
references: {paper's best: {successes: 494.87}}
arms:
  uniform: {replay_buffer_kwargs: {rule: uniform}}
  recipe: {}
  squared-error: {replay_buffer_kwargs: {rule: uniform}, loss: mse}
