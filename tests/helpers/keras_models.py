"""Small Keras models and their data. The files in `fixtures/keras` hold some of them."""

import keras
import numpy as np
from keras import layers

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 3)).astype("float32"), RNG.normal(size=(8, 2)).astype("float32")


@keras.saving.register_keras_serializable(package="tests")
class Scaled(keras.Model):
    """It has a variable of its own, makes its layer late, and adds to the compiled loss."""

    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.model = layers.Dense(2)
        self.model.build(shape)

    def call(self, x):
        return self.scale * self.model(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + self.scale**2


def nested():
    """Its layers have the paths at which a file could also hold a wrapped model's."""
    inner = keras.Sequential([layers.Dense(3), layers.BatchNormalization()])
    return keras.Sequential([keras.Input((3,)), layers.Dense(3), inner, layers.Dense(2)])


def functional():
    inputs = keras.Input((3,))
    return keras.Model(inputs, layers.Dense(2)(inputs))
