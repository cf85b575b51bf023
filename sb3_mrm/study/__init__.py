"""Studies: arms run over several seeds, their statistics and report, and the search for quotas."""
