"""The tasks. The rules for the radius are designed on the first half, and judged on the second."""

from . import forecasts, images, language, questions, tables

DESIGN = (
    "digits_noisy",
    "digits_few",
    "diabetes",
    "mlp",
    "next_character",
    "next_character_once",
    "cnn_noisy_sgd",
    "characters",
    "minilm_noisy",
    "full_cnn",
)
HELD_OUT = (
    "mlp_noisy_sgd",
    "mlp_regularised",
    "words_noisy",
    "ett_mlp",
    "characters_once",
    "cnn",
    "vit",
    "samformer",
    "minilm_lora",
    "full_cnn_noisy",
    "distilgpt2",
)
# Those on which the named methods are compared.
COMPARED = ("small_mlp", "small_mlp_noisy")

_ALL = forecasts.TASKS | images.TASKS | language.TASKS | questions.TASKS | tables.TASKS
TASKS = {name: _ALL[name] for name in DESIGN + HELD_OUT + COMPARED}
