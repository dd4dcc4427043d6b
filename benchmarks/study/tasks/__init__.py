"""The tasks. Those that are held out had no say in the steered radius's constants."""

from . import forecasts, images, language, questions, tables

DESIGN = ("digits_noisy", "diabetes", "mlp_regularised")
HELD_OUT = (
    "mlp_noisy_sgd",
    "mlp_all_noisy",
    "words_noisy",
    "ett_mlp",
    "characters_once",
    "long_tail",
    "balanced",
    "augmented",
    "cnn",
)
# Those on which the other remedies for overfitting are tried, and those whose rate is tuned.
RIVALLED = (*HELD_OUT[:4], "long_tail", "balanced", "augmented", "mlp_regularised")
TUNED = ("mlp_noisy_sgd", "words_noisy", "ett_mlp", "characters_once", "mlp_regularised")
# Those on which the named methods are compared.
COMPARED = ("small_mlp", "small_mlp_noisy")

TASKS = forecasts.TASKS | images.TASKS | language.TASKS | questions.TASKS | tables.TASKS
