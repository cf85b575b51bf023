"""RL Zoo hyperparameters, one YAML file per algorithm."""
