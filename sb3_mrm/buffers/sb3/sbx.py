"""SBX's algorithms, which slice one large sample into batches and compute their losses in JAX."""

from functools import cache

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_mrm.callers import local_variables

TAKES_NO_WEIGHTS = (
    "SBX computes its loss inside compiled JAX code, which takes no importance weights and reports no TD "
    "errors. Use a PartitionedReplayBuffer without scheme, alpha and bias_correction, or, for priorities, "
    "the algorithm of the same name in stable_baselines3 or sb3_contrib."
)


@cache
def is_sbx(algorithm: type) -> bool:
    return any(base.__module__.partition(".")[0] == "sbx" for base in algorithm.__mro__)


def batches_in_sample(model: OffPolicyAlgorithm, rows: int) -> int:
    """How many batches the ``train()`` that is running will cut from a sample of this many rows."""
    arguments = local_variables(model, "train")
    batches = arguments.get("gradient_steps", 1)
    return batches if batches > 1 and rows == batches * arguments.get("batch_size", 0) else 1
