import gymnasium as gym
import numpy as np
import pytest

from sb3_mrm.envs import BallAvoider, BallAvoiderRelative, blind_policy

EAST, WEST, SOUTH, NORTH = range(4)
SETTINGS = [
    {},
    {"width": 301, "height": 555, "radius": 12, "n_balls": 9, "player_speed": 7, "max_ball_speed": 4},
    {"width": 60, "height": 40, "radius": 2, "n_balls": 2, "player_speed": 19, "max_ball_speed": 40},
    {"n_balls": 0},
]


def placed(player, *balls, view=BallAvoider):
    env = view(n_balls=len(balls))
    env.reset(seed=0)
    env.player, env.balls = (*player, 10, 0), [list(ball) for ball in balls]
    return env


def episodes(policy, count):
    """Lengths and successes of a policy that reads the step number."""
    env = gym.make("sb3_mrm/BallAvoider-v0")
    results = []
    env.reset(seed=0)
    for _ in range(count):
        step, info = 0, {}
        while "is_success" not in info:
            info = env.step(policy(step))[-1]
            step += 1
        results.append((step, info["is_success"]))
        env.reset()
    return np.array(results).T


def test_starts_cover_the_papers_ranges_and_no_more():
    env = BallAvoider(n_balls=1000)
    starts = np.array([env.reset(seed=seed)[0] for seed in range(20)])
    assert (starts[:, :4] == [400, 200, 10, 0]).all()
    x, y, vx, vy = starts[:, 4:].reshape(-1, 4).T
    assert set(x) == {*range(50, 351), *range(450, 751)}
    assert set(y) == {*range(50, 151), *range(250, 351)}
    for velocity in (vx, vy):
        values, counts = np.unique(velocity, return_counts=True)
        assert values.tolist() == [*range(-10, 0), *range(1, 11)]
        assert counts == pytest.approx(1000, rel=0.15)


@pytest.mark.parametrize("settings", SETTINGS)
def test_both_views_follow_a_numpy_model_of_the_rules(settings):
    env, relative = BallAvoider(**settings), BallAvoiderRelative(**settings)
    arena, radius = np.array([env.width, env.height]), env.radius
    rng = np.random.default_rng(0)
    for seed in range(15):
        state = env.reset(seed=seed)[0].reshape(-1, 4).astype(float)
        assert relative.reset(seed=seed)[0] in relative.observation_space
        terminated = False
        while not terminated:
            action = rng.choice(4, p=np.roll([0.4, 0.2, 0.2, 0.2], seed))
            state[0, 2:] = env.player_speed * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])[action]
            state[:, :2] += state[:, 2:]
            at_wall = (state[:, :2] - radius <= 0) | (state[:, :2] + radius >= arena)
            state[1:, 2:][at_wall[1:]] *= -1
            distances = np.linalg.norm(state[1:, :2] - state[0, :2], axis=1)
            collision = "ball" if (distances < 2 * radius).any() else "wall" if at_wall[0].any() else None

            obs, reward, terminated, truncated, info = env.step(action)
            assert obs.tolist() == state.ravel().tolist()
            assert (reward, terminated, truncated) == (collision is None, collision is not None, False)
            assert info["collision"] == collision
            seen, *rest = relative.step(action)
            assert rest == [reward, terminated, truncated, info]
            assert obs in env.observation_space and seen in relative.observation_space
            assert (np.diff(np.linalg.norm(seen.reshape(-1, 4)[1:, :2], axis=1)) > -1e-5).all()


@pytest.mark.parametrize(
    ("action", "steps", "wall"),
    [(EAST, 38, "east"), (WEST, 38, "west"), (SOUTH, 18, "south"), (NORTH, 18, "north")],
)
def test_walls(action, steps, wall):
    env = placed((400, 200))
    for _ in range(steps - 1):
        assert env.step(action)[1:] == (1, False, False, {"collision": None, "direction": None})
    assert env.step(action)[1:] == (0, True, False, {"collision": "wall", "direction": wall})


@pytest.mark.parametrize(
    ("offsets", "direction"),
    [
        ([(40, -20)], "east"),
        ([(-40, 20)], "west"),
        ([(20, 40)], "south"),
        ([(-20, -40)], "north"),
        ([(-30, 30)], "west"),
        ([(45, 0), (0, -44), (-46, 0)], "north"),
        ([(30, 40)], None),  # exactly 50 apart
    ],
)
def test_a_ball_collision_points_at_the_nearest_ball(offsets, direction):
    env = placed((390, 200), *[(399 + dx, 199 + dy, 1, 1) for dx, dy in offsets])
    assert env.step(EAST)[-1] == {"collision": direction and "ball", "direction": direction}


def test_touching_a_wall_counts_and_a_ball_outranks_it():
    assert placed((765, 200)).step(EAST)[-1] == {"collision": "wall", "direction": "east"}
    assert placed((765, 200), (760, 240, 1, 1)).step(EAST)[-1] == {"collision": "ball", "direction": "south"}


def test_relative_view_by_hand():
    env = placed((600, 110), (195, 302, 5, -2), (710, 40, -10, 10), view=BallAvoiderRelative)
    expected = [0.5, -0.5, 0, -1, 1, -0.5, -1, 1, -4, 2, 0.5, -0.2]
    assert env.step(NORTH)[0] == pytest.approx(expected)


def test_random_play_lasts_51_steps():
    rng = np.random.default_rng(0)
    lengths, _ = episodes(lambda _: int(rng.random() * 4), 6000)
    assert lengths.mean() == pytest.approx(51, abs=2)  # three standard errors


def test_the_blind_baseline_lasts_117_steps():
    lengths, successes = episodes(blind_policy, 3000)
    assert lengths.mean() == pytest.approx(117, abs=7)  # three standard errors
    assert successes.mean() == pytest.approx(0.036, abs=0.01)
    assert (lengths[successes == 1] == 500).all()


@pytest.mark.parametrize(("limit", "success"), [(17, True), (18, False)])
def test_success_follows_the_time_limit_unless_the_last_step_collides(limit, success):
    env = gym.make("sb3_mrm/BallAvoider-v0", n_balls=0, max_episode_steps=limit)
    env.reset()
    infos = [env.step(NORTH)[-1] for _ in range(limit)]
    assert [info.get("is_success") for info in infos] == [None] * (limit - 1) + [success]
