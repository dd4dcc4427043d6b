"""The tasks. The automatic radius is designed on the first group, and judged on the second."""

import importlib

DESIGN = ("digits_noisy", "mlp", "cnn_noisy_sgd", "characters", "minilm_noisy")
HELD_OUT = ("mlp_noisy_sgd", "cnn", "vit", "samformer", "minilm_lora")

TASKS = {name: importlib.import_module(f"{__name__}.{name}").TASK for name in DESIGN + HELD_OUT}
