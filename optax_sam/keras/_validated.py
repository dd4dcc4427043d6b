"""Hands `fit`'s validation loss to the radius."""

import copy
import inspect
from typing import Any

import keras

_FIX = 'Call fit with validation_data or validation_split. Without such data, use rho="auto".'


class _Note(keras.callbacks.Callback):
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if "val_loss" in logs:
            self.model._sam.note_validation(logs["val_loss"])
        elif any(name.startswith("val_") for name in logs):
            raise ValueError(
                f'rho is "validation", but the logs have no val_loss, only {sorted(logs)}. Report '
                'a "loss" from the model\'s test_step or compute_metrics.'
            )


class Validated(keras.Model):
    """A base class placed after the model's class, so that its `fit` gets Keras's own arguments."""

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(super().fit).bind(*args, **kwargs)
        given = call.arguments
        if given.get("validation_data") is None and not given.get("validation_split"):
            raise ValueError(f'rho is "validation", but validation_data is None. {_FIX}')
        # `_Note` is the first callback, so that an epoch's checkpoint holds its validation loss.
        note, callbacks = _Note(), given.get("callbacks")
        if isinstance(callbacks, keras.callbacks.CallbackList):
            note.set_model(self)
            given["callbacks"] = copy.copy(callbacks)
            given["callbacks"].callbacks = [note, *callbacks.callbacks]
        else:
            given["callbacks"] = [note, *keras.tree.flatten(callbacks or [])]
        return super().fit(*call.args, **call.kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(f'rho is "validation", but train_on_batch has no validation data. {_FIX}')
