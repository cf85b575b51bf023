"""The networks of DQN and QMixDQN: SB3's, with layer norm, a dueling head and a convolution for grids."""

from sb3_mrm.dqn.policies.extractors import CombinedGridExtractor, GridCNN, fitting_extractor, is_small_grid
from sb3_mrm.dqn.policies.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = [
    "CnnPolicy",
    "CombinedGridExtractor",
    "GridCNN",
    "MlpPolicy",
    "MultiInputPolicy",
    "fitting_extractor",
    "is_small_grid",
]
