"""CommTensor, which waits for a call at the first use of its data."""
