"""Start-up, the world, and shutdown."""
