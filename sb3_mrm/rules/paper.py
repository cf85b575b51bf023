"""The rules of "Enhanced Deep Q-Learning with Multiple Replay Memories" (Hwang, 2025)."""

from sb3_mrm.rules.labeller import Transition

DIRECTIONS = ("east", "west", "south", "north")  # In the order of Ball Avoider's actions.
_ACCELERATE_LEFT, _ACCELERATE_RIGHT = 0, 2


def cart_pole(t: Transition) -> str:
    """Set apart the steps in which the pole leans one way and moves toward upright."""
    _, _, angle, angular_velocity = t.obs.tolist()
    if angle < 0 < angular_velocity:
        return "recovering_from_left"
    if angular_velocity < 0 < angle:
        return "recovering_from_right"
    return "other"


def mountain_car(t: Transition) -> str:
    """Set apart the steps in which the car accelerates the way it is moving."""
    _, velocity = t.obs.tolist()
    if velocity > 0 and t.action == _ACCELERATE_RIGHT:
        return "pushing_right"
    if velocity < 0 and t.action == _ACCELERATE_LEFT:
        return "pushing_left"
    return "other"


def ball_avoider_3(t: Transition) -> str:
    """Wall collisions, ball collisions and the rest."""
    return t.info["collision"] or "other"


def ball_avoider_12(t: Transition) -> str:
    """As :func:`ball_avoider_3`, split by the collision's direction or else the player's."""
    return f"{ball_avoider_3(t)}_{t.info['direction'] or DIRECTIONS[t.action]}"
