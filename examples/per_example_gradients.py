"""Per-example gradients of a softmax classifier with a 4x2 matrix and a bias, on 5 samples.

It then takes each sample's SAM gradient, both with the library's function and with `jax.vmap`.
"""

import argparse

import jax
import numpy as np
import optax

import optax_sam

RHO = 0.05


def loss_fn(params, batch):
    """The ordinary batch loss. It has no axis arguments, so it suits one sample too."""
    features, labels = batch
    logits = features @ params["w"] + params["b"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="no effect: this is always quick")
    parser.parse_args()
    np.set_printoptions(precision=4, suppress=True)

    rng = np.random.default_rng(0)
    params = jax.device_put({"w": rng.normal(size=(4, 2)), "b": np.zeros(2)})
    batch = jax.device_put((rng.normal(size=(5, 4)), rng.integers(2, size=5)))

    grads = jax.jit(optax_sam.per_example_grad(loss_fn))(params, batch)
    print("Shapes:", jax.tree.map(np.shape, grads))
    print("The first sample's gradient for the matrix:", grads["w"][0], sep="\n")
    print("Each sample's gradient for the bias:", grads["b"], sep="\n")
    print("Norms:", jax.jit(optax_sam.per_example_grad_norms(loss_fn))(params, batch))

    whole = jax.jit(jax.grad(loss_fn))(params, batch)
    np.testing.assert_allclose(np.mean(grads["w"], axis=0), whole["w"], atol=1e-6)
    print("Their mean is the batch's gradient.")

    sam_grads = jax.jit(optax_sam.per_example_sam_grad(loss_fn, RHO))(params, batch)
    print("Each sample's SAM gradient for the bias:", sam_grads["b"], sep="\n")

    # vmap takes the batch axis away, so this is right only for a loss that suits one sample.
    by_vmap = jax.jit(jax.vmap(optax_sam.sam_grad(loss_fn, RHO), in_axes=(None, 0)))(params, batch)
    np.testing.assert_allclose(by_vmap["w"], sam_grads["w"], atol=1e-6)
    print("jax.vmap(sam_grad(loss_fn)) gives the same.")


if __name__ == "__main__":
    main()
