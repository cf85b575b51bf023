"""Gymnasium's LunarLander, behind a check that names our extra when Box2D is missing."""

from sb3_mrm.extras import require

require("Box2D", "box2d")
require("pygame", "box2d")  # Gymnasium's Box2D package imports it even when nothing is rendered
LunarLander = require("gymnasium.envs.box2d", "box2d").LunarLander
