"""`per_example_sam_grad`. It is here since `_step` and `_per_example` may not import each other."""

from collections.abc import Callable
from typing import Any, Unpack

import optax

from optax_sam._base import leaves
from optax_sam._base.trees import Scalar
from optax_sam._batching.objective import Objective
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Pass
from optax_sam._loss.settings import takes_settings
from optax_sam._per_example.examples import ExampleOptions, Examples
from optax_sam._per_example.gradients import stacking
from optax_sam._step import pure
from optax_sam._step.ascent import Wanted, ascend
from optax_sam._step.method import descending
from optax_sam._step.options import Options


@takes_settings
def per_example_sam_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = pure.DEFAULT_RHO,
    *,
    p: Scalar = 2,
    mask: leaves.Mask = None,
    second_order: bool = False,
    method: optax.GradientTransformation | None = None,
    **options: Unpack[ExampleOptions],
) -> Callable[..., Any]:
    r"""Each example's gradient at its own perturbed point, \(\nabla L_i(w + \hat\epsilon(g_i))\).

    Their mean is `sam_grad` with `m=1`, which is far cheaper. `rho`, `p`, `mask`, `second_order`
    and `method` are as for `sam_value_and_grad`, and the rest as for `per_example_grad`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(w, x):
        ...     return jnp.mean((x @ w) ** 2) / 2
        >>> x = jnp.array([[1.0, 0.0], [0.0, 3.0]])
        >>> grads = optax_sam.per_example_sam_grad(loss_fn, 0.5)(jnp.ones(2), x)
        >>> print(f"{grads[0, 0]:.2f} {grads[1, 1]:.2f}")
        1.50 13.50

    References:
        Foret et al., [Sharpness-Aware Minimization for Efficiently Improving
        Generalization](https://arxiv.org/abs/2010.01412), 2021.
    """
    # Only what differs from its default is passed on, since `method` admits no options beside it.
    of_ascent = Options()
    if not (isinstance(p, (int, float)) and p == 2):
        of_ascent["p"] = p
    if mask is not None:
        of_ascent["mask"] = mask
    if second_order is not False:
        of_ascent["second_order"] = second_order
    recipe = pure.stateless_method(rho, method, of_ascent)
    if recipe.needs_batch:
        raise ValueError(
            "method has an option that splits the batch, but here each example is its own group. "
            "Give microbatch_size, example_weights and axis_name to per_example_sam_grad itself."
        )

    def gradient(examples: Examples, example: Batch) -> Pass:
        params = examples.loss.params
        inputs = pure.stateless_inputs(recipe, params)
        recipe.warn_of_rounding(params)
        objective = Objective(examples.loss, example._replace(weights=None))
        outcome = ascend(recipe, objective, descending(examples.trainable), inputs, Wanted())
        return outcome.plain._replace(grads=leaves.merge(outcome.plain.scales, outcome.grads))

    return stacking("per_example_sam_grad", loss_fn, options, gradient)
