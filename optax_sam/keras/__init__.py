"""SAM for Keras 3 models, on Keras's JAX back end."""

from optax_sam._base import checks

_FIX = "Set the environment variable KERAS_BACKEND=jax before Keras is first imported."

with checks.needs_extra("optax_sam.keras", "keras"):
    try:
        import keras as _keras
    except ModuleNotFoundError as error:
        if error.name == "keras":
            raise
        # Keras looks for TensorFlow unless it is told otherwise.
        raise ImportError(f"Keras could not import {error.name}. {_FIX}") from error

if _keras.backend.backend() != "jax":
    raise ImportError(
        f"optax_sam.keras needs Keras's JAX back end, but Keras uses {_keras.backend.backend()!r}. "
        f"{_FIX}"
    )

from optax_sam.keras._model import SharpnessAwareMinimization  # noqa: E402

__all__ = ["SharpnessAwareMinimization"]
