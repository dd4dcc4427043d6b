"""The tasks. Those that are held out had no say in the steered radius's constants."""

from . import forecasts, images, language, questions, tables

DESIGN = ("digits_noisy", "diabetes")
HELD_OUT = (
    "mlp_noisy_sgd",
    "mlp_regularised",
    "words_noisy",
    "ett_mlp",
    "characters_once",
    "long_tail",
    "balanced",
    "augmented",
    "cnn",
)
# Those on which the other remedies for overfitting are tried, and those whose rate is tuned.
RIVALLED = tuple(name for name in HELD_OUT if name not in ("characters_once", "cnn"))
TUNED = HELD_OUT[:5]
# Those on which the named methods are compared.
COMPARED = ("small_mlp", "small_mlp_noisy")

TASKS = forecasts.TASKS | images.TASKS | language.TASKS | questions.TASKS | tables.TASKS
