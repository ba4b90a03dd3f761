"""Data-parallel logistic regression, checked against the same training in one process.

mpiexec -n 4 python examples/train.py
"""

import numpy as np

import refcomm as dist

ROWS, FEATURES, STEPS = 4000, 20, 200


def make_data():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(ROWS, FEATURES))
    return inputs, inputs @ random.normal(size=FEATURES) + random.normal(size=ROWS) > 0


def train(inputs, labels, combine):
    weights = np.zeros(FEATURES)
    for _ in range(STEPS):
        gradient = inputs.T @ (1 / (1 + np.exp(-inputs @ weights)) - labels)
        combine(gradient)
        weights -= gradient / ROWS
    return weights


dist.init_process_group()
rank, size = dist.get_rank(), dist.get_world_size()
inputs, labels = make_data()
weights = train(inputs[rank::size], labels[rank::size], dist.all_reduce)

alone = train(inputs, labels, lambda gradient: None)
np.testing.assert_allclose(weights, alone, rtol=1e-9)
if rank == 0:
    accuracy = np.mean((inputs @ weights > 0) == labels)
    print(f"{size} ranks: accuracy {accuracy:.3f}; weights within {np.abs(weights - alone).max():.0e} of one process's")
dist.destroy_process_group()
