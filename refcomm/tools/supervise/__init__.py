"""`refcomm supervise`: sees a batch job to its end, from outside its ranks."""
