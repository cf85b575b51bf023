"""Importing this package registers the papers' environments under ``sb3_mrm/``, and MinAtar's games."""

from typing import Any

from gymnasium.envs.registration import WrapperSpec, register, registry

from sb3_mrm.envs.actions import DiscreteActions
from sb3_mrm.envs.ball_avoider import BallAvoider, BallAvoiderRelative, blind_policy
from sb3_mrm.envs.catch import Catch
from sb3_mrm.envs.wrappers import MaskVelocity, ReportSuccess, ScaleObservation

__all__ = [
    "BallAvoider",
    "BallAvoiderRelative",
    "Catch",
    "DiscreteActions",
    "MaskVelocity",
    "ReportSuccess",
    "ScaleObservation",
    "blind_policy",
]


def _register(
    name: str,
    entry_point: str,
    *,
    steps: int | None = None,
    threshold: float | None = None,
    success: str | None = None,
    velocities: tuple[int, ...] = (),
) -> None:
    # Gymnasium puts these wrappers outside its time limit, so they see any ``max_episode_steps``.
    wrappers = []
    if velocities:
        wrappers.append(_wrapper("MaskVelocity", indices=velocities))
    if success:
        wrappers.append(_wrapper("ReportSuccess", when=success))
    register(
        f"sb3_mrm/{name}",
        entry_point,
        max_episode_steps=steps,
        reward_threshold=threshold,
        additional_wrappers=tuple(wrappers),
    )


def _wrapper(name: str, **kwargs: Any) -> WrapperSpec:
    return WrapperSpec(name, f"{__name__}.wrappers:{name}", kwargs)


def _register_minatar() -> None:
    """Under MinAtar's own ids, which its package leaves unregistered. A good player would never stop."""
    for game in ("asterix", "breakout", "freeway", "seaquest", "space_invaders"):
        for version in (0, 1):
            env_id = f"MinAtar/{game.title().replace('_', '')}-v{version}"
            if env_id not in registry:
                kwargs = {"game": game, "use_minimal_action_set": version == 1}
                register(env_id, "sb3_mrm.envs.min_atar:MinAtar", max_episode_steps=10_000, kwargs=kwargs)


_register_minatar()
_register("BallAvoider-v0", "sb3_mrm.envs:BallAvoider", steps=500, threshold=475.0, success="survived")
_register(
    "BallAvoiderRelative-v0",
    "sb3_mrm.envs:BallAvoiderRelative",
    steps=500,
    threshold=475.0,
    success="survived",
)
_register("Catch-v0", "sb3_mrm.envs:Catch", threshold=1.0)
# No threshold: a late arrival can earn more than an early one.
_register(
    "MountainCarShaped-v0", "sb3_mrm.envs.mountain_car:MountainCarShaped", steps=200, success="terminated"
)
_register(
    "CartPoleNoVel-v1",
    "gymnasium.envs.classic_control:CartPoleEnv",
    steps=500,
    threshold=475.0,
    success="survived",
    velocities=(1, 3),
)
_register(
    "LunarLanderNoVel-v3",
    "sb3_mrm.envs.lunar_lander:LunarLander",
    steps=1000,
    threshold=200.0,
    success="rewarded",
    velocities=(2, 3, 5),
)
_register(
    "MountainCarNoVel-v0",
    "gymnasium.envs.classic_control:MountainCarEnv",
    steps=200,
    threshold=-110.0,
    success="terminated",
    velocities=(1,),
)
_register(
    "AcrobotNoVel-v1",
    "gymnasium.envs.classic_control:AcrobotEnv",
    steps=500,
    threshold=-100.0,
    success="terminated",
    velocities=(4, 5),
)
