# The study that wrote this folder in format 1. Every later release must open the folder as it is.
env: CartPole-v1
algo: dqn
conf: none
steps: 150
seeds: 2
eval_episodes: 2
eval_every: 75
curve_episodes: 2
success_return: 15
references: {random: 22}
hyperparams: {buffer_size: 200, learning_starts: 50, policy_kwargs: {net_arch: [8]}}
arms:
  uniform:
  split:
    replay_buffer_class: PartitionedReplayBuffer
    replay_buffer_kwargs: {rule: cart_pole}
