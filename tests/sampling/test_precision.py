"""GPT-2's logits lie near -100, where bfloat16 steps by 0.5. They must come from a float32 output layer."""

import pytest
import torch
from own_models import model_file
from plain_sampling import toy
from runs import EXAMPLES
from small_models import random_batch

import nanobst
from nanobst.checkpoint.format import Checkpoint
from nanobst.hardware import autocast

TEXT = "abcdefghijjihgfedcbaacegi"


def like_gpt2(**keys):
    """One channel of the last state is large and constant, and lowers every logit by about 100."""
    network, tokenizer = toy(arch="gpt2", bias=True, init_std=0.05, **keys)
    with torch.no_grad():
        network.encoder.norm.weight[0], network.encoder.norm.bias[0] = 0, 256
        network.lm_head.weight[:, 0] = -0.39 + 0.001 * torch.linspace(-1, 1, tokenizer.vocab_size)
    return network, Checkpoint(network.config, tokenizer, network.state_dict())


@pytest.mark.parametrize("keys", [{}, {"tie_embeddings": False}, {"model": "mtp"}])
def test_with_bfloat16_blocks_scores_and_greedy_tokens_are_those_of_float32(keys):
    network, checkpoint = like_gpt2(**keys)
    exact, fast = (nanobst.load(checkpoint, "cpu", dtype) for dtype in ("float32", "bfloat16"))
    states = fast.network.encode(torch.tensor([fast.tokenizer.encode(TEXT)]))
    logits = fast.network.predict(states)
    assert (fast.network.blocks()[0].mlp.up.weight.dtype, logits.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(fast.network.train().predict(states), logits)  # as for dropout while sampling
    fast.network.eval()
    assert logits.min() > -105 and logits.max() < -95
    assert (fast.score(TEXT) - exact.score(TEXT)).abs().max() < 0.03
    own = {"mtp_weight": 0.5, "draft_tokens": 1} if "model" in keys else {}
    ours, theirs = (
        model.generate(list(TEXT[:10]), temperature=0, length=1, **own) for model in (fast, exact)
    )
    assert [sample.tokens for sample in ours] == [sample.tokens for sample in theirs]
    assert [sample.score for sample in ours] == pytest.approx([sample.score for sample in theirs], abs=0.03)


@pytest.mark.parametrize(
    "body",
    [
        "def predict(self, *given): return super().predict(*given)",
        "def predict(self, x, *_): return x @ self.lm_head.weight.T",
        "def __init__(self, c): super().__init__(c); self.lm_head = nn.Linear(c.n_embd, c.vocab_size, False)"
        "; self.init_weights()",
    ],
)
def test_a_models_own_last_layers_are_as_exact_as_a_gpts(tmp_path, body):
    path = model_file(tmp_path, f"class Mine(GPT):\n    {body}")
    own, plain = like_gpt2(model=path, tie_embeddings=False), like_gpt2(tie_embeddings=False)
    ours, theirs = (
        nanobst.load(own[1], "cpu", "bfloat16", model=path),
        nanobst.load(plain[1], "cpu", "bfloat16"),
    )
    torch.testing.assert_close(ours.score(TEXT), theirs.score(TEXT))
    batch = random_batch(0)
    batch.tokens %= ours.config.vocab_size
    with autocast(torch.device("cpu"), torch.bfloat16):
        sums = [network.measure(network.plan(batch, torch.arange(4).numpy())) for network, _ in (own, plain)]
    torch.testing.assert_close(*sums)


def test_validation_under_autocast_has_a_float32_output_layer_and_training_has_not():
    network, _ = like_gpt2()
    batch = random_batch(0)
    batch.tokens %= network.config.vocab_size
    inputs = network.plan(batch, torch.arange(4).numpy())
    exact = network.measure(inputs)["loss"]
    with autocast(torch.device("cpu"), torch.bfloat16):
        total, count = network.measure(inputs)["loss"]
        assert network.train().predict(network.states(inputs)).dtype == torch.bfloat16
    assert abs(total - exact[0]) / count < 0.002


@pytest.mark.parametrize("name", [*EXAMPLES, "bst", "nextlat", "mtp", "diffusion"])
@pytest.mark.slow
def test_every_model_writes_in_bfloat16(name):
    keys = EXAMPLES.get(name, {"model": name})
    network, tokenizer = toy(**keys)
    own = {key: value for key, value in keys.items() if name in EXAMPLES}
    model = nanobst.load(
        Checkpoint(network.config, tokenizer, network.state_dict()), "cpu", "bfloat16", **own
    )
    drafts = {"draft_tokens": 2} if name in ("nextlat", "mtp") else {}
    assert len(model.generate("abc", length=5, **drafts)[0].tokens) == 5
