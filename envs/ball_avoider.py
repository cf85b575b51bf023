"""Ball Avoider, in the paper's view and in the player's."""

from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_mrm.checks import whole_number
from sb3_mrm.envs.game import BLUE, RED, Game, checked_action, refuse_unknown_options

EAST, WEST, SOUTH, NORTH = range(4)
DIRECTIONS = ("east", "west", "south", "north")


class BallAvoider(Game):
    """Steer a blue ball clear of the walls and of bouncing red balls (Hwang, 2025).

    Actions 0-3 move the player east, west, south (y grows) or north. The observation is x, y, vx, vy
    of the player, then of each red ball, in pixels. A step earns 1, or 0 when it ends the episode: the
    player's edge touches a wall, or it overlaps a red ball.

    ``info["collision"]`` is ``"wall"``, ``"ball"`` (also when both are hit) or ``None``.
    ``info["direction"]`` is the side of the player that was hit, from ``DIRECTIONS``, or ``None``.
    The registered id adds the limit of 500 steps and ``info["is_success"]``.

    :param render_mode: ``"rgb_array"``, ``"human"`` or ``None``
    :param width: of the arena, from 8 radii to 4,096
    :param height: of the arena, from 8 radii to 4,096
    :param radius: of the player and of each red ball
    :param n_balls: number of red balls, up to 1,000
    :param player_speed: pixels per step
    :param max_ball_speed: the most pixels per step that a red ball moves along each axis
    """

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(
        self,
        render_mode: str | None = None,
        *,
        width: int = 800,
        height: int = 400,
        radius: int = 25,
        n_balls: int = 5,
        player_speed: int = 10,
        max_ball_speed: int = 10,
    ) -> None:
        self.radius = whole_number("radius", radius, 1, 512)
        self.width = whole_number("width (at least 8 radii)", width, 8 * self.radius, 4096)
        self.height = whole_number("height (at least 8 radii)", height, 8 * self.radius, 4096)
        self.n_balls = whole_number("n_balls", n_balls, 0, 1000)
        shorter_side = min(self.width, self.height)
        self.player_speed = whole_number("player_speed", player_speed, 1, shorter_side)
        self.max_ball_speed = whole_number("max_ball_speed", max_ball_speed, 1, shorter_side)
        super().__init__(render_mode, (self.width, self.height))

        # The state is plain floats: on a few balls, Python's arithmetic is far cheaper than NumPy's calls.
        self.player: tuple[float, ...] = ()
        self.balls: list[list[float]] = []
        speed, edge = float(self.player_speed), float(self.radius)
        self._velocities = ((speed, 0.0), (-speed, 0.0), (0.0, speed), (0.0, -speed))
        self._limits = (edge, self.width - edge, self.height - edge, (2 * edge) ** 2)

        self.action_space = spaces.Discrete(4)
        low, high = np.array(self._bounds(), dtype=np.float32)
        self.observation_space = spaces.Box(low, high)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        refuse_unknown_options(options or {})
        super().reset(seed=seed)
        x, y, gap = self.width / 2, self.height / 2, 2 * self.radius
        self.player = (x, y, *self._velocities[EAST])
        # Red balls start a diameter or more from the walls and from the arena's two centre lines.
        self.balls = [
            [
                x + _signed_integer(a, gap, self.width // 2 - gap),
                y + _signed_integer(b, gap, self.height // 2 - gap),
                _signed_integer(c, 1, self.max_ball_speed),
                _signed_integer(d, 1, self.max_ball_speed),
            ]
            for a, b, c, d in self.np_random.random((self.n_balls, 4)).tolist()
        ]
        if self.render_mode == "human":
            self.render()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = checked_action(action, DIRECTIONS)
        edge, max_x, max_y, nearest = self._limits  # ``nearest``: the squared distance a hit must beat
        vx, vy = self._velocities[action]
        x, y = self.player[0] + vx, self.player[1] + vy
        self.player = (x, y, vx, vy)

        collision = direction = None
        if not (edge < x < max_x and edge < y < max_y):
            collision, direction = "wall", DIRECTIONS[action]
        for ball in self.balls:
            ball_x, ball_y, ball_vx, ball_vy = ball
            ball[0] = ball_x = ball_x + ball_vx
            ball[1] = ball_y = ball_y + ball_vy
            if ball_x <= edge or ball_x >= max_x:
                ball[2] = -ball_vx
            if ball_y <= edge or ball_y >= max_y:
                ball[3] = -ball_vy
            dx, dy = ball_x - x, ball_y - y
            if dx * dx + dy * dy < nearest:
                nearest = dx * dx + dy * dy
                collision, direction = "ball", _direction_of(dx, dy)

        if self.render_mode == "human":
            self.render()
        ended = collision is not None
        info = {"collision": collision, "direction": direction}
        return self._observe(), 0.0 if ended else 1.0, ended, False, info

    def _observe(self) -> np.ndarray:
        values = [*self.player]
        for ball in self.balls:
            values += ball
        return np.array(values, np.float32)

    def _bounds(self) -> tuple[list[float], list[float]]:
        """The least and greatest observation. A ball faster than its radius can leave the arena."""
        low: list[float] = []
        high: list[float] = []
        for speed in [self.player_speed] + [self.max_ball_speed] * self.n_balls:
            margin = min(0, self.radius - speed)
            low += [margin, margin, -speed, -speed]
            high += [self.width - margin, self.height - margin, speed, speed]
        return low, high

    def _draw(self, pygame: ModuleType, canvas: Any) -> None:
        pygame.draw.rect(canvas, (70, 70, 76), canvas.get_rect(), width=2)
        for colour, (x, y, vx, vy) in [*((RED, ball) for ball in self.balls), (BLUE, self.player)]:
            pygame.draw.circle(canvas, colour, (x, y), self.radius)
            # A white dot shows the heading, so that a still frame can be read.
            reach = 0.6 * self.radius / (vx * vx + vy * vy) ** 0.5
            pygame.draw.circle(canvas, "white", (x + reach * vx, y + reach * vy), self.radius / 6)


class BallAvoiderRelative(BallAvoider):
    """The same game as :class:`BallAvoider`, with the same arguments, seen from the player.

    The observation is the player's position (the walls at -1 and 1) and velocity (-1, 0 or 1), then for
    each red ball, nearest first, its offset from the player in units of two diameters and its velocity
    over ``max_ball_speed``.
    """

    def _observe(self) -> np.ndarray:
        x, y, vx, vy = self.player
        unit, top = 4.0 * self.radius, float(self.max_ball_speed)
        seen = []
        for ball_x, ball_y, ball_vx, ball_vy in self.balls:
            dx, dy = (ball_x - x) / unit, (ball_y - y) / unit
            seen.append((dx * dx + dy * dy, (dx, dy, ball_vx / top, ball_vy / top)))
        seen.sort()
        speed = self.player_speed
        values = [2.0 * x / self.width - 1.0, 2.0 * y / self.height - 1.0, vx / speed, vy / speed]
        for _, ball in seen:
            values += ball
        return np.array(values, np.float32)

    def _bounds(self) -> tuple[list[float], list[float]]:
        overshoot = max(0, self.player_speed - self.radius, self.max_ball_speed - self.radius)
        x, y, unit = self.width + 2 * overshoot, self.height + 2 * overshoot, 4 * self.radius
        high = [x / self.width, y / self.height, 1, 1] + [x / unit, y / unit, 1, 1] * self.n_balls
        return [-value for value in high], high


def blind_policy(step: int) -> int:
    """The baseline that never looks: go to the default arena's north-east corner and shuffle there.

    :param step: steps taken so far in the episode, from 0
    :return: a Ball Avoider action
    """
    if step < 17:
        return NORTH
    if step < 17 + 37:
        return EAST
    return EAST if step % 2 else WEST


def _signed_integer(uniform: float, low: int, high: int) -> float:
    """Turn a draw from [0, 1) into one from the whole numbers ±low to ±high."""
    count = high - low + 1
    index = int(uniform * 2 * count)
    return float(low + index if index < count else count - low - index)


def _direction_of(dx: float, dy: float) -> str:
    if abs(dx) >= abs(dy):
        return "east" if dx > 0 else "west"
    return "south" if dy > 0 else "north"
