"""Study files that `sb3-mrm study NAME` runs."""
