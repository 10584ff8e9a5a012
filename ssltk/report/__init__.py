"""The pages: a run's report, and the comparison of runs."""
