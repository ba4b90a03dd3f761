"""Any array as a flat run of elements in C order and native byte order, which is what travels."""
