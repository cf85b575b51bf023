# The MinAtar block of hyperparams/mrm_dqn.yml, and that block without each of its parts.
# It was tuned on Asterix and Seaquest with seed 100, and never on the other games.
# These ids have all six actions, and sticky ones. A score range ends at Rainbow's return after
# 10 million steps (Obando-Ceron and Castro, 2021), so a scaled score is the ratio to that.
algo: mrm_dqn
steps: 1000000
seeds: 3
metric: training_return
eval_episodes: 10
window: 100
arms:
  recipe: {}
  uniform: {replay_buffer_class: null}
  squared-error: {loss: mse, value_range: null, n_atoms: null}
  no-pooling: {policy_kwargs: {layer_norm: true, optimizer_kwargs: &decay {weight_decay: 0.1, decoupled_weight_decay: true}}}
  # The pooled filters are normalized even here.
  no-layer-norm: {policy_kwargs: {features_extractor_kwargs: &pooling {pooled_filters: 32}, optimizer_kwargs: *decay}}
  no-weight-decay: {policy_kwargs: {layer_norm: true, features_extractor_kwargs: *pooling}}
  one-step: {n_steps: 1}
envs:
  Asterix: {env: MinAtar/Asterix-v0, score_range: [0, 42]}
  Breakout: {env: MinAtar/Breakout-v0, score_range: [0, 11.3]}
  Freeway: {env: MinAtar/Freeway-v0, score_range: [0, 57]}
  Seaquest: {env: MinAtar/Seaquest-v0, score_range: [0, 10]}
  Space Invaders: {env: MinAtar/SpaceInvaders-v0, score_range: [0, 92]}
