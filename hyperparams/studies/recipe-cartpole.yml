# The block of hyperparams/mrm_dqn.yml, with its partitions and without.
env: CartPole-v1
episodes: 1000
seeds: 10
metric: successes
success_return: 500
references: {paper's best: {successes: 157.97}}
arms:
  uniform: {replay_buffer_kwargs: {rule: uniform}}
  recipe: {}
