"""``sb3-mrm tune``: the search over several seeds, and the test of its winner."""
