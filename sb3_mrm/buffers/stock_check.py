"""Checks a buffer against the stock algorithm that trains from it, since SB3 itself never does."""

import sys
from types import FrameType
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def training_model() -> OffPolicyAlgorithm | None:
    """The model whose ``train()`` is running in this thread. SB3 tells a buffer nothing of its model."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "train" and isinstance(
            model := frame.f_locals.get("self"), OffPolicyAlgorithm
        ):
            return model
        frame = frame.f_back
    return None


def stored_form(space: spaces.Space) -> str:
    """What a buffer and a model must agree on: everything about a space but a Box's bounds."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key!r}: {stored_form(space[key])}' for key in sorted(space))})"
    return f"Box({space.shape}, {space.dtype})" if isinstance(space, spaces.Box) else str(space)


class StockCheck:
    """Its errors are never a ValueError, which the Zoo would count as a pruned trial and hide."""

    def __init__(self) -> None:
        self._has_checked_spaces = False

    def __call__(self, buffer: Any, model: OffPolicyAlgorithm) -> None:
        if buffer.gamma not in (None, model.gamma) or model.n_steps not in (1, buffer.n_steps):
            raise RuntimeError(
                f"The model has gamma={model.gamma} and n_steps={model.n_steps}, but its buffer has "
                f"gamma={buffer.gamma} and n_steps={buffer.n_steps}, and the buffer's would count. Give it "
                "the model's in replay_buffer_kwargs, as 'sb3-mrm train' does, or load a buffer with them."
            )
        for name in () if self._has_checked_spaces else ("observation_space", "action_space"):
            found, wanted = (stored_form(getattr(each, name)) for each in (buffer, model))
            if found != wanted:
                raise RuntimeError(
                    f"The buffer has the {name} {found}, but the model has {wanted}. Load a buffer that "
                    "was filled on the model's env."
                )
        self._has_checked_spaces = True
