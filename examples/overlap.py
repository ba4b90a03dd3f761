"""Data-parallel training in which each layer's gradient is reduced while the layers below it compute theirs.

mpiexec -n 2 python examples/overlap.py
"""

import numpy as np

import refcomm as dist

LAYERS, WIDTH, BATCH, STEPS, RATE = 4, 256, 64, 20, 0.5


def step(weights, inputs, targets, overlap):
    activations = [inputs]
    for weight in weights:
        activations.append(np.tanh(activations[-1] @ weight))
    error = activations[-1] - targets
    loss, gradients = float(np.mean(error**2)), {}
    for layer in reversed(range(LAYERS)):
        error = error * (1 - activations[layer + 1] ** 2)
        gradients[layer] = dist.CommTensor(activations[layer].T @ error / BATCH)
        dist.all_reduce(gradients[layer], dist.ReduceOp.AVG, async_op=overlap)
        error = error @ weights[layer].T
    # Nobody calls wait(). Each product waits for its own gradient, and for no other.
    for layer, gradient in gradients.items():
        weights[layer] -= RATE * gradient
    return loss


def train(overlap):
    shared, own = np.random.default_rng(0), np.random.default_rng((1, dist.get_rank()))
    weights = [shared.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) for _ in range(LAYERS)]
    inputs = own.normal(size=(BATCH, WIDTH))
    losses = [step(weights, inputs, np.tanh(inputs) / 2, overlap) for _ in range(STEPS)]
    return weights, losses


def main():
    dist.init_process_group()
    (weights, losses), (reference, _) = train(overlap=True), train(overlap=False)
    if not np.allclose(weights, reference):
        raise SystemExit("the overlapped and the blocking run differ")
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f} in {STEPS} steps, with the weights of the blocking run")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
