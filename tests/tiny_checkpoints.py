"""Small random models, and a little text, for the import and export tests."""

import functools

import pytest
import torch

from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Config
from nanobst.errors import UserError
from nanobst.models import build_model, model_from_weights
from nanobst.tokenizer.kinds import CharTokenizer

TEXT = "".join(f"The cat sat on mat {i % 7}, and the dog's bowl was {i % 3} feet away.\n" for i in range(200))
QUICK_RUN = [
    "--device=cpu", "--dtype=float32", "--compile=False", "--batch_size=4", "--gradient_accumulation_steps=1",
    "--eval_iters=2",
]  # fmt: skip


def random_checkpoint(tokenizer=None, **keys):
    """Norms and biases are random too, so that mixing two of them up changes the logits."""
    tokenizer = tokenizer or CharTokenizer(sorted(set(TEXT)))
    shape = dict(n_layer=2, n_head=4, n_embd=32, block_size=32, compile=False)
    config = Config(**(shape | {"vocab_size": tokenizer.vocab_size, "eos_id": tokenizer.eos_id} | keys))
    return Checkpoint(config, tokenizer, randomised(build_model(config)).state_dict())


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator) + (parameter.dim() == 1)
    return model.eval()


@torch.no_grad()
def logits(checkpoint, ids):
    model = model_from_weights(checkpoint.config, checkpoint.model)
    return model.predict(model.encode(torch.tensor([ids])))[0]


def refusal(function, *args, **keys):
    with pytest.raises(UserError) as caught:
        function(*args, **keys)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@functools.cache
def _on_the_hub(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return bool(hub.hf_hub_download(name, "config.json"))
    except Exception:
        return False


def needs_hub(name):
    if not _on_the_hub(name):
        pytest.skip(f"{name} cannot be reached on the Hugging Face hub")


class LeavesAMark:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")
