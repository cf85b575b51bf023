"""Running a plan: one run, what it records, and the processes and clusters that runs execute in."""
