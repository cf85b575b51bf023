# The buffer with no arguments against three simple alternatives, all with one-step targets.
# The scheme was tuned on the first six tasks, with seeds from 100 up, and never on the last four.
# The blocks of those four were chosen by whether uniform replay learns with them.
# Each score range starts at the mean return of random play.
algo: mrm_dqn
conf: none
seeds: 10
metric: auc
eval_episodes: 5
hyperparams:
  policy: MlpPolicy
  n_envs: 8
  learning_rate: lin_0.002
  batch_size: 64
  buffer_size: 50000
  learning_starts: 1000
  train_freq: 1
  policy_kwargs: {net_arch: [64, 64]}
arms:
  uniform: {}
  squared-error: {loss: mse}
  prioritized: {replay_buffer_class: PrioritizedReplayBuffer}
  default: {replay_buffer_class: PartitionedReplayBuffer}
rivals: {default: [prioritized, squared-error]}
envs:
  Ball Avoider:
    env: sb3_mrm/BallAvoiderRelative-v0
    steps: 320000
    window: 100
    score_range: [51, 500]
    hyperparams:
      <<: &dqn {target_update_interval: 400, exploration_fraction: 0.2, exploration_final_eps: 0.02}
      n_envs: 16
      batch_size: 128
      buffer_size: 200000
      learning_starts: 2000
      gamma: 0.95
      target_update_interval: 2000
  CartPole: {env: CartPole-v1, steps: 48000, score_range: [22, 500], hyperparams: *dqn}
  LunarLander: {env: LunarLander-v3, steps: 120000, score_range: [-179, 200], hyperparams: *dqn}
  FrozenLake:
    env: FrozenLake-v1
    steps: 32000
    window: 100
    score_range: [0.014, 0.74]
    hyperparams: {<<: *dqn, buffer_size: 20000, callback: [sb3_mrm.study.probes.ValueBias]}
  Breakout:
    env: MinAtar/Breakout-v1
    steps: 160000
    window: 100
    score_range: [0.38, 10]
    hyperparams: &minatar {<<: *dqn, n_envs: 16, target_update_interval: 1000}
  Pendulum:
    env: Pendulum-v1
    algo: sac
    steps: 8000
    window: 4
    score_range: [-1230, -150]
    hyperparams: {n_envs: 4, learning_rate: 0.004, batch_size: 128, learning_starts: 400, gamma: 0.98, tau: 0.03}
    arms: {squared-error: uniform}
  Acrobot: {env: Acrobot-v1, steps: 64000, score_range: [-500, -80], hyperparams: *dqn}
  Space Invaders:
    env: MinAtar/SpaceInvaders-v1
    steps: 160000
    window: 100
    score_range: [4.1, 45]
    hyperparams: *minatar
  Lava Gap:
    env: MiniGrid-LavaGapS5-v0
    gym_packages: [minigrid]
    steps: 48000
    window: 50
    score_range: [0.04, 0.94]
    hyperparams:
      <<: *dqn
      buffer_size: 20000
      gamma: 0.9
      exploration_fraction: 0.5
      exploration_final_eps: 0.05
      env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
  Hopper:
    env: Hopper-v5
    algo: sac
    steps: 80000
    seeds: 5
    score_range: [19, 1000]
    hyperparams: {n_envs: 4, learning_rate: 0.001, batch_size: 128, learning_starts: 4000, tau: 0.02}
    arms: {squared-error: uniform}
