"""What a step is charged, against counts that share no code with it; and that no split into batches changes a run."""

import random

import numpy as np
import pytest
import torch
from own_models import model_file, rows_file
from runs import EXAMPLES, ROOT, At, column, fit, flags
from small_models import LEAN
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import train
from nanobst import hardware
from nanobst.batch import named_losses
from nanobst.checkpoint.run_folder import newest_checkpoint
from nanobst.errors import UserError
from nanobst.randomness import derive_seed, row_seeds

MODELS = {
    "gpt": {},
    "frozen": dict(freeze=["token_embedding", "encoder.blocks.0"]),
    "bst": dict(model="bst"),
    "unfused bst": dict(model="bst", use_fused_kernels=False),
    "lean bst": LEAN,
    "bst on a frozen gpt": LEAN | dict(freeze=["forward_encoder", "token_embedding", "lm_head"]),
    "nextlat": dict(model="nextlat", file_keys=dict(nextlat_horizon=2)),
    "mtp": dict(model="mtp", file_keys=dict(mtp_heads="sequential")),
    "diffusion": dict(model="diffusion"),
    "joint_bst": dict(model="joint_bst", bst_told_gaps=8),
    **EXAMPLES,
    **{name: dict(model=str(ROOT / f"examples/{name}.py")) for name in ("token_order", "gated_head")},
}


def counted_by_torch(model, batch, seeds):
    """Rows of one length together, and without their padding."""
    inputs, total = batch.tokens[:, :-1], 0
    lengths = np.array([row.nonzero().max() + 1 for row in batch.scored | (inputs != model.config.eos_id)])
    for T in set(lengths):
        rows = lengths == T
        planned = model.plan(batch.cut(T, rows), seeds[rows])
        with (
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            named_losses(model(planned))["loss"].backward()
        total += counter.get_total_flops()
    return total


def charged_and_counted(folder, data, **keys):
    counts = []

    def count(model, batch, **_):
        model.checked.pop("skips prompts", None)  # a shortcut lowers no charge
        seeds = row_seeds(derive_seed(model.config.seed, "pairs"), np.arange(len(batch.tokens)))
        counts.append(counted_by_torch(model, batch, seeds))

    shape = dict(block_size=64, batch_size=6, vocab_size=300, max_iters=1, eval_iters=1)
    return fit(folder / "run", data, **shape | keys, callbacks=[At([1], count)])["flops"], counts[0]


@pytest.mark.parametrize(
    "name, on_rows",
    [(name, True) for name in [*MODELS, "repeated", "side_head", "lstm", "first_third", "denoiser"]]
    + [(name, False) for name in ("gpt", "bst", "lean bst", "diffusion", "joint_bst")],
)
@pytest.mark.mostly_slow
def test_the_charge_is_what_torch_counts(tmp_path, stories, name, on_rows):
    keys = MODELS[name] if name in MODELS else dict(model=model_file(tmp_path, name))
    charged, counted = charged_and_counted(tmp_path, rows_file(tmp_path) if on_rows else stories, **keys)
    assert charged == pytest.approx(counted, rel=0.05)


@pytest.mark.parametrize("name", ["joint_bst", "bst", "nextlat", "diffusion"])
@pytest.mark.mostly_slow
def test_compiling_changes_no_charge(tmp_path, monkeypatch, name):
    monkeypatch.setattr(hardware, "can_compile", lambda _: True)
    keys = dict(block_size=33, max_iters=1, eval_iters=1, file_keys=dict(walks_min_length=12)) | MODELS[name]
    with torch.compiler.set_stance("force_eager"):
        charges = {
            fit(tmp_path / str(on), "tasks/walks.py", compile=on, **keys)["flops"] for on in (False, True)
        }
    assert len(charges) == 1


@pytest.mark.slow
@pytest.mark.parametrize("model", [str(ROOT / "examples/registers.py"), "joint_bst"], ids=["own", "joint"])
def test_a_vocabulary_padded_for_16_bit_kernels_costs_nothing_more(tmp_path, stories, model):
    keys = dict(model=model, vocab_size=257, max_iters=1, eval_iters=1, freeze=["token_embedding"])
    wide, narrow = (fit(tmp_path / dtype, stories, dtype=dtype, **keys) for dtype in ("float32", "bfloat16"))
    assert narrow["flops"] == wide["flops"]


@pytest.mark.slow
def test_tiles_and_recomputed_blocks_cost_nothing_more(tmp_path, stories):
    keys = dict(model=model_file(tmp_path, "side_head"), bst_pairs_per_token=0, max_iters=1, eval_iters=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nanobst.nn.pairs.TILES_FROM_LENGTH", 1)
        dear = fit(tmp_path / "a", stories, **keys, activation_checkpointing=True)
    assert dear["flops"] == pytest.approx(fit(tmp_path / "b", stories, **keys)["flops"], rel=0.01)


def test_the_looped_and_the_recurrent_stack_cost_what_they_do_by_hand(tmp_path, stories):
    C, T, tokens, mlp = 16, 16, 4 * 16, 3 * 24 * 16
    for name, keys, block in (
        ("looped", dict(file_keys=dict(loops=3)), 3 * (4 * C * C + 2 * T * C + mlp)),
        ("recurrent", {}, 3 * C * C + mlp),
    ):
        final = fit(tmp_path / name, stories, max_iters=1, **EXAMPLES[name], **keys)
        V = newest_checkpoint(tmp_path / name).config.vocab_size
        assert final["flops"] == 6 * tokens * (2 * block + V * C)


@pytest.mark.slow
def test_a_dry_run_counts_a_users_model_too(tmp_path, stories):
    arguments = flags(
        tmp_path / "run", stories, model=model_file(tmp_path, "repeated"), vocab_size=40, max_iters=1
    )
    assert train.main([*arguments, "--dry_run"])["flops_per_step"] == train.main(arguments)["flops"]


@pytest.mark.parametrize("per_token", [1, 10**6])
def test_a_flops_method_can_raise_the_charge_and_never_lower_it(tmp_path, stories, per_token):
    source = f"class Mine(GPT):\n    def flops(self, inputs): return {per_token} * inputs.scored.numel()"
    stated = fit(tmp_path / "a", stories, model=model_file(tmp_path, source), max_iters=2)["flops"]
    assert stated == max(per_token * 2 * 4 * 16, fit(tmp_path / "b", stories, max_iters=2)["flops"])


def test_flops_that_cannot_be_counted_are_not_printed(tmp_path, stories, capsys):
    source = """
        class Mine(GPT):
            def forward(self, inputs, scale=1.0):
                return super().forward(inputs, scale) + 0 * inputs.tokens[3].sum()
    """
    final = fit(tmp_path / "a", stories, model=model_file(tmp_path, source), max_iters=2)
    assert "cannot be counted" in capsys.readouterr().err and not {"flops", "mfu"} & final.keys()
    with pytest.raises(UserError, match="another budget than max_flops"):
        fit(tmp_path / "b", stories, model=model_file(tmp_path, source), max_flops=1e9)


def test_counting_and_checking_leave_a_models_own_state_alone(tmp_path, stories):
    source = """
        class Mine(GPT):
            def __init__(self, config):
                super().__init__(config)
                self.calls = 0
                self.register_buffer("seen", torch.zeros(1))

            def forward(self, inputs, scale=1.0):
                self.calls += 1
                self.seen += 1
                return super().forward(inputs, scale)
    """
    found = []
    note = At([3], lambda model, **_: found.extend([model.calls, model.seen.item()]))
    fit(tmp_path / "run", stories, model=model_file(tmp_path, source), max_iters=3, callbacks=[note])
    assert found == [3, 3]


def random_keys(draw, name):
    def some(**choices):
        return {key: draw.choice(values) for key, values in choices.items()}

    keys = some(
        arch=["llama", "gpt2", EXAMPLES["looped"]["arch"], EXAMPLES["recurrent"]["arch"]], bias=[False, True],
        n_kv_head=[0, 1], qk_norm=[False, True], token_shift=[False, True], document_mask=[True, False],
        context_length=[0, 0, 2], seed=range(99), activation_checkpointing=[False, True],
    )  # fmt: skip
    if name in ("bst", "gated_head", "joint_bst"):
        keys |= some(
            bst_pairs_per_token=[0, 1, 3], bst_pair_minimum_gap=[1, 2], bst_pair_maximum_gap=[-1, 6],
            bst_pair_subsample_rate=[1, 1, 0.5], bst_inner_pair_share=[1, 0.5], bst_inner_previous_share=[1, 0.5],
            bst_backward_pair_share=[1, 0.5], bst_whole_edge_pairs=[True, False], bst_told_gaps=[0, 5, 5],
            bst_open_goal_share=[0, 0.8], bst_previous_token_loss=[True, False], bst_backward_layers=[0, 1],
            bst_backward_encoder=[True, True, False], bst_head_width=[12], pair_batch_size=[0, 50],
        )  # fmt: skip
        keys["bst_near_pair_share"] = draw.choice([0, 0.7]) if keys["bst_told_gaps"] else 0
    if name == "joint_bst":
        keys |= dict(bst_backward_encoder=True, file_keys=some(joint_span=[4, 6, 0]))
    if name == "nextlat":
        keys["file_keys"] = some(nextlat_horizon=[1, 3], nextlat_kl_weight=[0.5, 1])
    if name == "mtp":
        keys["file_keys"] = some(mtp_heads=["linear", "parallel", "sequential"], mtp_horizon=[1, 3])
    if name == "registers":
        keys |= dict(token_shift=False, arch=draw.choice(["llama", "gpt2"]))
    if name == "lora":
        keys["arch"] = draw.choice(["llama", "gpt2"])
    return keys | {"model": MODELS[name].get("model", name)}


NAMES = [
    "gpt",
    "bst",
    "bst",
    "bst",
    "nextlat",
    "mtp",
    "registers",
    "teacherless",
    "ema_teacher",
    "lora",
    "token_order",
    "diffusion",
    "joint_bst",
]


# Rows are padded, which is where a split can matter. Text is tried on the first few.
@pytest.mark.parametrize(
    "number, on_rows", [(n, True) for n in range(len(NAMES))] + [(n, False) for n in (0, 1, 2, 12)]
)
@pytest.mark.mostly_slow(13)
def test_the_curve_and_the_flops_do_not_depend_on_the_split_into_batches(
    tmp_path, stories, monkeypatch, on_rows, number
):
    monkeypatch.setattr("nanobst.nn.pairs.OPEN_GOAL_TOKENS", 3)
    monkeypatch.setattr("nanobst.nn.pairs.TILES_FROM_LENGTH", 30)  # so that only some batches come in tiles
    keys = random_keys(random.Random(2 * number + on_rows), NAMES[number])
    keys |= dict(block_size=64 if on_rows else 16, max_iters=3, eval_interval=0, learning_rate=1e-3)
    keys |= dict(bst_pair_minimum_gap=1) if on_rows else {}  # or no answer would end
    data = rows_file(tmp_path) if on_rows else stories
    for size in 6, 1:
        split = dict(batch_size=size, gradient_accumulation_steps=6 // size, eval_iters=6 // size)
        fit(tmp_path / str(size), data, **keys, **split)
    for name in "train_loss", "val_loss", "grad_norm":
        assert column(tmp_path / "1", name) == pytest.approx(column(tmp_path / "6", name), abs=1e-5, rel=1e-5)
    for name in "flops", "tokens":
        assert column(tmp_path / "1", name) == column(tmp_path / "6", name)
