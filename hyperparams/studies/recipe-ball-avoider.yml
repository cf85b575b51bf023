# The block of hyperparams/mrm_dqn.yml, with its partitions and without. Both had the tuning
# of recipe-ball-avoider-tuning, which chose the same settings for each.
env: sb3_mrm/BallAvoider-v0
episodes: 20000
seeds: 10
metric: successes
eval_episodes: 200
window: 500
references:
  paper MRM12 in 30,000 episodes: {successes: 1161.93}
  blind baseline: {successes: 712, final_return: 116}
arms:
  uniform: {replay_buffer_kwargs: {rule: uniform}}
  recipe: {}
  no-symmetries: {augment: null, seeds: 1}
