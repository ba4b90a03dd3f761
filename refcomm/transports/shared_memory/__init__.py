"""The ranks of one host meet in shared memory: a segment, rounds in it, and collectives made of rounds."""
