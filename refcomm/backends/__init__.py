"""The libraries that move data. A backend translates and posts; it holds no policy."""
