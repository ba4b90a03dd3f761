"""Where a run's time went: all ranks' calls on one clock, who waited for whom, and which rank is slow."""
