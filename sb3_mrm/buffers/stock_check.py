"""Checks a buffer against the stock algorithm that trains from it, since SB3 itself never does."""

from types import FrameType
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


class StockCheck:
    def __init__(self) -> None:
        self._has_checked_spaces = False

    def __call__(self, buffer: Any, caller: FrameType) -> None:
        """Refuse a ``train()`` whose model has settings that the buffer would silently override."""
        model = caller.f_locals.get("self") if caller.f_code.co_name == "train" else None
        if not isinstance(model, OffPolicyAlgorithm):
            return
        if buffer.gamma not in (None, model.gamma) or model.n_steps not in (1, buffer.n_steps):
            raise ValueError(
                f"The model has gamma={model.gamma} and n_steps={model.n_steps}, but its buffer has "
                f"gamma={buffer.gamma} and n_steps={buffer.n_steps}, and the buffer's would count. Give it "
                "the model's in replay_buffer_kwargs, or load a buffer that was saved with them."
            )
        if not self._has_checked_spaces:
            for name in ("observation_space", "action_space"):
                if getattr(buffer, name) != getattr(model, name):
                    raise ValueError(
                        f"The buffer has the {name} {getattr(buffer, name)}, but the model has "
                        f"{getattr(model, name)}. Load a buffer that was filled on the model's env."
                    )
            self._has_checked_spaces = True
