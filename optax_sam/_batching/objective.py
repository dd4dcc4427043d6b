"""A loss on a batch, differentiated one microbatch and one device at a time."""

import dataclasses
from collections.abc import Callable

import jax

from optax_sam._base import float8, trees
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data, sweep
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Loss, Pass


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean loss of one batch or group."""

    loss: Loss
    batch: Batch
    devices: Devices = dataclasses.field(default_factory=Devices)
    microbatch_size: int | None = None
    is_group: bool = False  # Whether its aux will be put together with other groups'.
    last_alone: bool = False  # Whether the last example is a piece of its own.

    @property
    def _is_in_pieces(self) -> bool:
        return bool(self.microbatch_size or self.devices.names)

    def _average(self, fn: Callable[[Batch], Outputs]) -> Outputs:
        if self.microbatch_size or self.last_alone:
            size = self.microbatch_size or max(self.batch.size - 1, 1)
            return sweep.over_pieces(
                fn, self.batch, size, self.devices, most_at_once=1, last_alone=self.last_alone
            )
        if self.devices.names or self.batch.weights is not None:
            return sweep.over_devices(fn, self.batch, self.devices)
        return fn(self.batch)

    def _differentiate(self, params: PyTree, piece: Batch, keep_aux: bool) -> Pass:
        result = self.loss.differentiate(params, piece)
        if not keep_aux:
            return result._replace(aux=None)
        if self._is_in_pieces or self.is_group:
            aux_data.validate(
                result.aux,
                aux_data.modes_for(self.loss, result.aux),
                piece.size if piece.data else None,
                lambda: self.loss.aux_of_doubled(params, piece),
            )
        return result

    def evaluate(self, params: PyTree, *, keep_aux: bool = False) -> Pass:
        if not self._is_in_pieces:
            loss, aux, grads = self._differentiate(params, self.batch, keep_aux)
            loss, mean = self._average(lambda _: Outputs(mean=(loss, grads))).mean
            if keep_aux and self.batch.weights is not None:
                modes = aux_data.modes_for(self.loss, aux)
                aux = aux_data.drop_unless(self.batch.weights.sum() != 0, aux, modes)
            return Pass(loss, aux, float8.with_scales(mean, grads))

        def of_piece(piece: Batch) -> Outputs:
            result = self._differentiate(params, piece, keep_aux)
            modes = aux_data.modes_for(self.loss, result.aux) if keep_aux else None
            return aux_data.sort(result, Pass(None, modes, aux_data.gradient_modes(result.grads)))

        return aux_data.unsort(self._average(of_piece))

    def gradient(self, params: PyTree) -> PyTree:
        """The gradient, for a caller who will pull a cotangent back through it.

        Left to JAX, that would keep every microbatch's activations, let padding's NaN back in,
        and without `check_vma` give each device the Hessian of its own examples.
        """

        def plain(params: PyTree) -> PyTree:
            return self.evaluate(params).grads

        if not self._is_in_pieces and self.batch.weights is None:
            return plain(params)
        by_pieces = jax.custom_vjp(plain)
        by_pieces.defvjp(lambda w: (plain(w), w), lambda w, ct: (self.pull_back(w, ct),))
        return by_pieces(params)

    def pull_back(self, params: PyTree, cotangent: PyTree) -> PyTree:
        """The Hessian applied to `cotangent`, piece by piece so that memory stays bounded."""

        # The cotangent enters the backward pass where gradients are still scaled.
        scale = self.loss.convention.loss_scale
        cotangent = cotangent if scale is None else trees.scale(scale, cotangent)

        def of_piece(piece: Batch) -> Outputs:
            local = self.loss.devices.local
            _, pullback = jax.vjp(lambda w: self.loss.differentiate(w, piece).grads, local(params))
            return Outputs(mean=pullback(local(cotangent))[0])

        product = self._average(of_piece).mean
        return product if scale is None else trees.scale(1 / scale, product)
