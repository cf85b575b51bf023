"""Catch, the task of the Q-mix paper."""

from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from sb3_mrm.checks import whole_number
from sb3_mrm.envs.game import BLUE, RED, Game, checked_action, refuse_unknown_options


class Catch(Game):
    """Move a basket along the bottom row to catch a fruit that falls one row per step.

    Actions 0-2 are left, stay and right. The observation is the grid, flattened row by row, with ones
    at the fruit and the basket. The last step earns 1 for a catch and -1 for a miss, and sets
    ``info["is_success"]``; the others earn 0.

    ``reset(options={"fruit": column, "basket": centre})`` chooses the start, or either half of it.

    :param render_mode: ``"rgb_array"``, ``"human"`` or ``None``
    :param rows: of the grid, 2 to 400; an episode has one step fewer
    :param columns: of the grid, up to 400
    :param basket_width: an odd number of cells
    """

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self, render_mode: str | None = None, *, rows: int = 10, columns: int = 10, basket_width: int = 3
    ) -> None:
        self.rows = whole_number("rows", rows, 2, 400)
        self.columns = whole_number("columns", columns, 1, 400)
        self.basket_width = whole_number("basket_width (at most columns)", basket_width, 1, self.columns)
        if self.basket_width % 2 == 0:
            raise ValueError(f"basket_width must be odd, so that the basket has a centre, not {basket_width}")
        self._cell = 400 // max(self.rows, self.columns)
        super().__init__(render_mode, (self.columns * self._cell, self.rows * self._cell))

        self._reach = self.basket_width // 2
        self._centres = range(self._reach, self.columns - self._reach)
        self.fruit_row, self.fruit_column, self.basket = 0, 0, self._reach
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Box(0, 1, (self.rows * self.columns,), np.float32)

    @property
    def starts(self) -> list[dict[str, int]]:
        """Every start, as options for ``reset``."""
        return [
            {"fruit": fruit, "basket": basket} for fruit in range(self.columns) for basket in self._centres
        ]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        centres = self._centres
        # ``random`` costs a fraction of ``integers``, which matters when an episode has nine steps.
        index, fruit = divmod(int(self.np_random.random() * len(centres) * self.columns), self.columns)
        basket = centres[index]
        if options:
            refuse_unknown_options(options, ("fruit", "basket"))
            fruit = whole_number("fruit", options.get("fruit", fruit), 0, self.columns - 1)
            basket = whole_number("basket", options.get("basket", basket), centres[0], centres[-1])
        self.fruit_row, self.fruit_column, self.basket = 0, fruit, basket
        if self.render_mode == "human":
            self.render()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = checked_action(action, ("left", "stay", "right"))
        if self.fruit_row == self.rows - 1:
            raise ResetNeeded("The fruit has landed: call reset() before the next step")
        moved = self.basket + (-1, 0, 1)[action]
        if moved in self._centres:
            self.basket = moved
        self.fruit_row += 1
        if self.render_mode == "human":
            self.render()
        if self.fruit_row < self.rows - 1:
            return self._observe(), 0.0, False, False, {}
        caught = abs(self.fruit_column - self.basket) <= self._reach
        return self._observe(), 1.0 if caught else -1.0, True, False, {"is_success": caught}

    def _observe(self) -> np.ndarray:
        grid = np.zeros(self.rows * self.columns, np.float32)
        centre = (self.rows - 1) * self.columns + self.basket
        grid[centre - self._reach : centre + self._reach + 1] = 1.0
        grid[self.fruit_row * self.columns + self.fruit_column] = 1.0
        return grid

    def _draw(self, pygame: ModuleType, canvas: Any) -> None:
        cell = self._cell
        left, top = (self.basket - self._reach) * cell, (self.rows - 1) * cell
        pygame.draw.rect(canvas, BLUE, (left, top, self.basket_width * cell, cell))
        fruit = (self.fruit_column * cell, self.fruit_row * cell, cell, cell)
        pygame.draw.rect(canvas, RED, fruit, border_radius=cell // 2)
