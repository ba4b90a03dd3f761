"""The public functions. Each checks its own arguments and hands the call to its group."""
