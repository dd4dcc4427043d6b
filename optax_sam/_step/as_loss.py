"""SAM as a loss, for trainers that take the gradient themselves."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import compiled, devices, jaxprs, leaves, models, trees, varying
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.call import BatchArgnums, Call
from optax_sam._loss.settings import AuxReduce, Settings
from optax_sam._step import backward_rule, pure, step
from optax_sam._step.ascent import Wanted
from optax_sam._step.method import Method
from optax_sam._step.options import Options, takes_options


def _has_short_range(program: jaxprs.Program) -> bool:
    """Whether the program computes in float16 or float8, where the loss's scale matters."""
    equations = (equation for inner in jaxprs.walk(program) for equation in inner.equations)
    dtypes = {jaxprs.dtype(atom) for equation in equations for atom in equation.outvars}
    return any(jnp.issubdtype(x, jnp.floating) and jnp.finfo(x).nexp < 8 for x in dtypes)


def _frozen_check(method: Method, params: PyTree) -> Callable[[list[bool]], None]:
    """Returns a check that warns if a leaf is perturbed, but is not being differentiated."""
    chosen = dict(jax.tree.leaves_with_path(method.chosen(params))).keys()
    paths = [path for path, _ in jax.tree.leaves_with_path(leaves.trainable(params))]
    is_chosen = [path in chosen for path in paths]

    def check(differentiated: list[bool]) -> None:
        triples = zip(paths, is_chosen, differentiated, strict=True)
        frozen = [path for path, perturbed, trained in triples if perturbed and not trained]
        if frozen and any(differentiated):
            warnings.warn(
                f"sam_loss perturbs params{jax.tree_util.keystr(frozen[0])}, which is not being "
                "differentiated. If it is frozen, leave it out with mask= or, for an NNX model, "
                "pass the optimizer's filter, such as wrt=nnx.LoRAParam.",
                stacklevel=2,
            )

    return check


def _evaluate(method: Method, call: Call, settings: Settings) -> tuple[jax.Array, PyTree]:
    """The loss and aux, with the method's step as the loss's derivative."""
    inputs = pure.stateless_inputs(method, call.params)
    params, structure = jax.tree.flatten(leaves.trainable(call.params))
    # Under `shard_map`, JAX requires that a gradient vary over the same axes as its parameter.
    mesh = devices.find(method.options["axis_name"], call._replace(params=None))
    axes = mesh.local_axes.difference(mesh.names) | (mesh.local_axes & varying.axes_of(params))
    params = varying.over(axes, params)
    traced_aux = []  # It shows how to rebuild aux from its arrays.

    def at(params: list[jax.Array]) -> Call:
        return call._replace(
            params=leaves.merge(jax.tree.unflatten(structure, params), call.params)
        )

    def arrays(loss: Any, aux: PyTree) -> list[jax.Array]:
        return [varying.over(axes, loss), *compiled.pack(aux).arrays]

    def plain(params: list[jax.Array]) -> list[jax.Array]:
        loss, aux = step.value(method, at(params), settings)
        traced_aux.append(compiled.pack(aux))
        return arrays(loss, aux)

    plain_program, _ = jaxprs.trace(plain, params)
    # Using the cotangent as the loss scale delays both gradients until the backward pass. A loop
    # over parts would then run twice, for the value and the gradients, so it is scaled only if the
    # loss computes in float16 or float8.
    uses_scale = not method.cuts_batch or _has_short_range(plain_program)

    def sam(params: list[jax.Array], cotangent: jax.Array) -> list[jax.Array]:
        size = trees.as_divisor(jnp.abs(trees.widen(jax.lax.stop_gradient(cotangent))))
        scaled = dataclasses.replace(settings, loss_scale=size if uses_scale else None)
        outcome = step.step(method, at(params), scaled, inputs, Wanted())
        grads = trees.scale(cotangent, trees.conj(outcome.grads))
        grads = jax.tree.leaves(leaves.merge(outcome.plain.scales, grads))
        grads = varying.over(axes, trees.cast_like(grads, params))
        return arrays(*outcome.plain[:2]) + grads

    sam_program, _ = jaxprs.trace(sam, params, plain_program.outputs[0].aval)
    check = _frozen_check(method, call.params)
    loss, *results = backward_rule.attach(plain_program, sam_program, params, check)
    return jnp.asarray(loss), traced_aux[0].unpack(map(jnp.asarray, results))


@takes_options
def sam_loss(
    loss_fn: Callable[..., Any],
    rho: Scalar = pure.DEFAULT_RHO,
    *,
    has_aux: bool = False,
    wrt: Any = None,
    batch_argnums: BatchArgnums = None,
    aux_reduce: AuxReduce = None,
    method: optax.GradientTransformation | None = None,
    **options: Unpack[Options],
) -> Callable[..., Any]:
    r"""A loss with the value of `loss_fn`, whose gradient in the parameters is SAM's.

    It goes wherever a trainer takes a loss. Calling it takes one forward pass, and
    `jax.value_and_grad` of it takes two gradients. Both run at the scale by which the caller
    multiplies the loss, so dynamic loss scaling covers them both.

    Derivatives in other arguments or in closed-over values, and those of aux, are `loss_fn`'s own,
    at the unperturbed parameters. Forward mode and a derivative in `rho` are errors, though the
    gradient can be differentiated in any way. `loss_fn` must work under `jax.jit`.

    Args:
        loss_fn: Maps `(params, *args, **kwargs)` to a scalar. `params` may be an Equinox or NNX
            model. The statistics and random streams of the latter advance once a call.
        rho: The radius, which may be traced.
        has_aux: Whether `loss_fn`, and so the result, returns `(loss, aux)`.
        wrt: For an NNX model, the variables that are trained. `None` is `nnx.Param`.
        batch_argnums: As for `sam_value_and_grad`.
        aux_reduce: As for `sam_value_and_grad`.
        method: A method without state to run in place of SAM, such as `asam(0.5)`.
        **options: See `Options`.

    Returns:
        A function with `loss_fn`'s arguments and results. With `axis_name`, its value and gradient
        are those of all the devices' examples.

    Examples:
        >>> import jax, optax_sam
        >>> loss = optax_sam.sam_loss(lambda a: a**2, rho=0.05)
        >>> print("%.2f %.2f" % jax.value_and_grad(loss)(1.0))
        1.00 2.10
    """
    recipe = pure.stateless_method(rho, method, options)
    own = {"has_aux": has_aux, "batch_argnums": batch_argnums, "aux_reduce": aux_reduce}
    settings = recipe.settings(loss_fn, **own)

    def run(call: Call, settings: Settings) -> tuple[Any]:
        return (_evaluate(recipe, call, settings),)

    @functools.wraps(loss_fn, updated=())  # Trainers inspect the loss's signature.
    def loss(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        if models.is_model(params):
            snapshot = models.snapshot(params, wrt, args, kwargs)
            return snapshot.step(loss_fn, recipe, settings, run)[0]
        params = models.split(params, wrt).params
        models.reject_stateful(params, "sam_value_and_grad")
        result = _evaluate(recipe, Call(loss_fn, params, args, kwargs), settings)
        return result if has_aux else result[0]

    return loss
