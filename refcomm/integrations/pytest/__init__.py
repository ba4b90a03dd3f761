"""The pytest plugin. pytest's own process is the controller, and each rank runs a pytest that does as it is told."""
