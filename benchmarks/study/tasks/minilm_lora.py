"""MiniLM fine-tuned on the TREC questions through LoRA adapters of rank 8."""

from examples._minilm import LORA_AND_HEAD, Classifier

from ..data import trec
from ..task import Task

TASK = Task(
    "TREC, MiniLM, LoRA",
    trec.load_for_minilm,
    lambda pretrained, rngs: Classifier(*pretrained, len(trec.CLASSES), lora_rank=8, rngs=rngs),
    learning_rate=8e-3,
    epochs=4,
    batch_size=16,
    trained=LORA_AND_HEAD,
    validations=2,
)
