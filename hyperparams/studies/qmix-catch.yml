# The Q-mix paper's task, with each of the method's three parts left out in turn. The paper states no
# hyperparameters; these are ours, and we read its epochs as episodes.
env: sb3_mrm/Catch-v0
algo: qmix_dqn
conf: none
episodes: 800
seeds: 10
metric: training_success_rate
eval_every: 25
eval_starts: {fruit: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], basket: [1, 2, 3, 4, 5, 6, 7, 8]}
window: 100
hyperparams:
  policy: MlpPolicy
  policy_kwargs: {net_arch: [100, 100]}
  loss: mse
  learning_rate: 0.001
  gamma: 0.9
  buffer_size: 5000
  learning_starts: 100
  train_freq: 1
  batch_size: 32
  target_update_interval: 100
  exploration_fraction: 0.2
  exploration_final_eps: 0.1
arms:
  dqn: {algo: mrm_dqn}
  qmix: {}
  mask-copy: {weight_copy: mask}
  no-partial-copy: {weight_copy: full}
  no-mixing: {mixing: none}
  no-one-hot: {exploration: epsilon_greedy}
