"""What the commands doctor, bench and supervise run."""
