import os

from hypothesis import settings

from tests.zoo.workspace import command, folder  # noqa: F401

# Set before PyTorch and pygame load, and inherited by the processes that tests start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
