"""What Ball Avoider and Catch share: checks of their settings, and rendering."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_mrm.extras import require

BACKGROUND = (246, 246, 242)
BLUE = (38, 110, 214)
RED = (222, 62, 52)


def checked_action(action: Any, names: Sequence[str]) -> int:
    """Return the action as a position in ``names``."""
    try:
        if 0 <= (position := operator.index(action)) < len(names):
            return position
    except TypeError:
        pass
    raise ValueError(
        f"The action must be an integer from 0 to {len(names) - 1} ({', '.join(names)}), not {action!r}"
    )


def refuse_unknown_options(options: dict[str, Any], known: Collection[str] = ()) -> None:
    """Refuse ``reset`` options that would otherwise be ignored."""
    for name in options:
        if name not in known:
            raise ValueError(f"Unknown reset option {name!r}. This env takes: {', '.join(known) or 'none'}")


class Game(gym.Env[np.ndarray, Any], ABC):
    """An env that draws itself with pygame, which is loaded on the first render.

    :param render_mode: ``"rgb_array"``, ``"human"`` or ``None``
    :param frame_size: width and height of a frame, in pixels
    """

    def __init__(self, render_mode: str | None, frame_size: tuple[int, int]) -> None:
        modes = self.metadata["render_modes"]
        if render_mode is not None and render_mode not in modes:
            raise ValueError(f"render_mode must be None or one of {modes}, not {render_mode!r}")
        self.render_mode = render_mode
        self._frame_size = frame_size
        self._clock: Any = None  # set while a window is open

    @abstractmethod
    def _draw(self, pygame: ModuleType, canvas: Any) -> None:
        """Draw the present state on a blank surface."""

    def render(self) -> Any:
        if self.render_mode is None:
            gym.logger.warn('Nothing to render: make the env with render_mode="rgb_array" or "human".')
            return None
        pygame = require("pygame", "render")
        canvas = pygame.Surface(self._frame_size)
        canvas.fill(BACKGROUND)
        self._draw(pygame, canvas)
        if self.render_mode == "rgb_array":
            return np.ascontiguousarray(pygame.surfarray.array3d(canvas).swapaxes(0, 1))
        # A process has one pygame window, which another env may have closed.
        if self._clock is None or pygame.display.get_surface() is None:
            pygame.display.init()
            pygame.display.set_mode(self._frame_size)
            pygame.display.set_caption(type(self).__name__)
            self._clock = pygame.time.Clock()
        pygame.display.get_surface().blit(canvas, (0, 0))
        pygame.event.pump()
        pygame.display.flip()
        self._clock.tick(self.metadata["render_fps"])
        return None

    def close(self) -> None:
        if self._clock is not None:
            require("pygame", "render").display.quit()
            self._clock = None
