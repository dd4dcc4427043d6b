"""A view shares a Keras model's attributes, but has its own methods and `compile` settings."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Self

import keras


@functools.cache
def _join(*bases: Any) -> type:
    first = bases[0]
    joined = type(first.__name__, bases, {"__module__": first.__module__})
    package, _, name = keras.saving.get_registered_name(first).rpartition(">")
    if package:  # Both save under `first`'s name. `first` is registered last, so the name loads it.
        for cls in (joined, first):
            keras.saving.register_keras_serializable(package, name)(cls)
    return joined


class View(keras.Model):
    """An instance of a model's class, whose attributes are read from and written to that model.

    Attributes that `compile` sets stay on the view, so the model keeps its optimizer and loss.
    """

    _is_apart: bool  # Whether attributes are being set on the view, and not on the model.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return object.__new__(cls)  # Skips Keras's layer set-up, which the model has had.

    def _attach(self, model: Any, *last: type) -> None:
        """Makes this a view of `model`. Methods resolve to the view, the model's class, `last`."""
        bases: Any = type(self), type(model), *last
        object.__setattr__(self, "__class__", _join(*bases))
        method = self.compile

        @functools.wraps(method)
        def compile(*args: Any, **kwargs: Any) -> Any:
            with self._apart():
                return method(*args, **kwargs)

        # `compile` is set on the instance, since Keras does not compile a loaded model whose class
        # overrides it. The model is held in a closure, so that Keras does not save it twice.
        self.__dict__.update(compile=compile, _viewed=lambda: model, _is_apart=False)
        self.__dict__.update(train_function=None, test_function=None, predict_function=None)

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        before, self._is_apart = self._is_apart, True
        try:
            yield
        finally:
            self._is_apart = before

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name not in own and "_viewed" in own and name in (shared := vars(own["_viewed"]())):
            return shared[name]
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_descriptor = hasattr(getattr(type(self), name, None), "__get__")
        if self._is_apart or is_descriptor or name in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._viewed(), name, value)

    def __delattr__(self, name: str) -> None:
        del (self.__dict__ if name in vars(self) else vars(self._viewed()))[name]

    def __reduce__(self) -> tuple[Any, ...]:
        method, *rest = super().__reduce__()  # Bound to the joined class, which pickle cannot name.
        return getattr(keras.Model, method.__name__), *rest

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *vars(self._viewed())}]
