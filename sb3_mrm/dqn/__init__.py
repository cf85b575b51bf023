"""DQN, QMixDQN and RecurrentDDQN, on one training loop."""

from stable_baselines3.dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

from sb3_mrm.dqn.dqn import DQN
from sb3_mrm.dqn.qmix import QMixDQN

__all__ = ["DQN", "CnnPolicy", "MlpPolicy", "MultiInputPolicy", "QMixDQN"]
