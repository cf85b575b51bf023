# The block of hyperparams/recurrent_ddqn.yml, which draws uniformly, and the same with partitions.
env: sb3_mrm/LunarLanderNoVel-v3
algo: recurrent_ddqn
seeds: 3
eval_episodes: 40
arms:
  recipe: {}
  partitioned: {replay_buffer_class: PartitionedReplayBuffer, replay_buffer_kwargs: {rule: outcome}}
