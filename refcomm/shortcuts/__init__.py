"""A faster way through `Group` for the calls of an inner loop.

For a small array, the objects, generators and method calls of the general path cost several times what MPI does. So
a synchronous call on dense NumPy arrays, made again from the same line, runs as one function in which all that is
constant has been looked up. It writes the same entry, casts the same vote and makes the same calls of the library, so
its peers may be on either path. It hands the call to the general path at the first thing that is out of the ordinary.
"""
