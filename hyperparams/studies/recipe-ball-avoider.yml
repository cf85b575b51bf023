# The block of hyperparams/mrm_dqn.yml, with its partitions and without.
env: sb3_mrm/BallAvoider-v0
episodes: 30000
seeds: 3
metric: successes
eval_episodes: 200
window: 500
references:
  paper MRM12: {successes: 1161.93}
  blind baseline: {successes: 1068, final_return: 116}
arms:
  uniform: {replay_buffer_kwargs: {rule: uniform}}
  recipe: {}
  no-symmetries: {augment: null, seeds: 1}
