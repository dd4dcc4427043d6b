"""Opens files without `"format": 2`, which hold the model as a layer of a wrapper model."""

from collections.abc import Callable
from typing import Any

import keras


class _Last(keras.Layer):
    """Calls `when_loaded` last. Keras has no hook for that, but loads attributes in name order."""

    def __init__(self, when_loaded: Callable[[], None]) -> None:
        super().__init__(name="last")
        self.when_loaded = when_loaded

    def load_own_variables(self, store: Any) -> None:
        self.when_loaded()


class Nested(keras.Model):
    """Lays out `sam`'s variables as such a file does, and turns into `sam` once they are loaded."""

    def __init__(self, sam: Any) -> None:
        super().__init__(name=sam.name)
        self.model, self.radius, self.built = sam._viewed(), sam._sam_radius, True
        self._sam = lambda: sam
        self.__dict__["_zz_last"] = _Last(self._become_sam)

    @property
    def optimizer(self) -> Any:
        return getattr(self._sam(), "optimizer", None)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        sam, arguments = self._sam(), keras.saving.deserialize_keras_object(config)
        # An optimizer shared with the inner model has its state saved under that model.
        if "shared_object_id" in (config["optimizer"] or {}):
            arguments["optimizer"] = self.model.optimizer
        with sam._apart():
            keras.Model.compile(sam, **arguments)
        if sam.built and not sam.optimizer.built:
            sam.optimizer.build(sam.trainable_variables)

    def compile(self, *args: Any, **kwargs: Any) -> None:  # Reached if no weights were loaded.
        self._become_sam()
        self.compile(*args, **kwargs)

    def _become_sam(self) -> None:
        sam = self._sam()
        object.__setattr__(self, "__class__", type(sam))
        object.__setattr__(self, "__dict__", vars(sam))
