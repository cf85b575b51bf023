# Tasks that need memory, all with one setting: the POPGym block of hyperparams/recurrent_ddqn.yml.
# It was tuned with seeds from 100 up, and never on the last two tasks.
# A score range starts at the return of random play.
algo: recurrent_ddqn
gym_packages: [popgym]
steps: 500000
seeds: 3
eval_episodes: 100
window: 100
arms:
  recipe: {}
  one-step: {q_lambda: 0}
envs:
  RepeatFirstEasy: {env: popgym-RepeatFirstEasy-v0, score_range: [-0.5, 1]}
  RepeatFirstMedium: {env: popgym-RepeatFirstMedium-v0, score_range: [-0.5, 1]}
  RepeatPreviousEasy: {env: popgym-RepeatPreviousEasy-v0, score_range: [-0.5, 1]}
  NoisyPositionOnlyCartPoleMedium:
    env: popgym-NoisyPositionOnlyCartPoleMedium-v0
    score_range: [0.11, 1]
    eval_episodes: 1000  # its returns vary widely
  RepeatPreviousMedium: {env: popgym-RepeatPreviousMedium-v0, score_range: [-0.5, 1]}
  MemoryS7: {env: MiniGrid-MemoryS7-v0, gym_packages: [minigrid], score_range: [0.2, 1]}
