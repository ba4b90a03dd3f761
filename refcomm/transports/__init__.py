"""The libraries and the shared memory that move data. A transport binds a call and starts it; it holds no policy."""
