"""nanoGPT's checkpoints, made here by a plain model with its names and its optimizer groups."""

import json
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny_checkpoints import TEXT, LeavesAMark, logits, needs_hub, randomised, refusal
from torch import nn

import sample
import train
from nanobst.checkpoint.run_folder import newest_checkpoint
from nanobst.interop.opening import open_model

CHARS = sorted(set(TEXT))
IDS = [CHARS.index(char) for char in TEXT]
C, HEADS, T = 16, 2, 16


class PlainGPT2(nn.Module):
    def __init__(self, vocab_size, bias):
        super().__init__()

        def block():
            attn = nn.ModuleDict({"c_attn": nn.Linear(C, 3 * C, bias), "c_proj": nn.Linear(C, C, bias)})
            mlp = nn.ModuleDict({"c_fc": nn.Linear(C, 4 * C, bias), "c_proj": nn.Linear(4 * C, C, bias)})
            return nn.ModuleDict({"ln_1": norm(), "attn": attn, "ln_2": norm(), "mlp": mlp})

        def norm():
            return nn.LayerNorm(C, bias=bias)

        tables = {"wte": nn.Embedding(vocab_size, C), "wpe": nn.Embedding(T, C)}
        self.transformer = nn.ModuleDict(tables | {"h": nn.ModuleList([block(), block()]), "ln_f": norm()})
        self.lm_head = nn.Linear(C, vocab_size, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, ids):
        x = self.transformer.wte(torch.tensor(ids)) + self.transformer.wpe.weight[: len(ids)]
        for block in self.transformer.h:
            q, k, v = block.attn.c_attn(block.ln_1(x)).view(len(ids), 3, HEADS, -1).permute(1, 2, 0, 3)
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block.attn.c_proj(y.transpose(0, 1).flatten(1))
            x = x + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(x))))
        return self.lm_head(self.transformer.ln_f(x))


def write_meta(folder, chars=CHARS):
    folder.mkdir(parents=True, exist_ok=True)
    meta = {
        "vocab_size": len(chars),
        "itos": dict(enumerate(chars)),
        "stoi": {c: i for i, c in enumerate(chars)},
    }
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))


def nanogpt_checkout(root, bias=False, prefix="", old_groups=False, vocab_size=None):
    """root/out/ckpt.pt after three updates, and root/data/cats."""
    model = randomised(PlainGPT2(vocab_size or len(CHARS), bias))
    named = sorted(model.named_parameters()) if old_groups else list(model.named_parameters())
    decays = {n: p.dim() == 2 and (".h." in n or not old_groups) for n, p in named}
    optimizer = torch.optim.AdamW(
        [{"params": [p for n, p in named if decays[n] == d]} for d in (True, False)]
    )
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(IDS[:T]), torch.tensor(IDS[1 : T + 1])).backward()
        optimizer.step()

    shape = dict(n_layer=2, n_head=HEADS, n_embd=C, block_size=T, bias=bias, dropout=0.0)
    keys = dict(
        dataset="cats", batch_size=4, gradient_accumulation_steps=1, learning_rate=1e-3, max_iters=5,
        eval_iters=2, always_save_checkpoint=True, device="cuda", dtype="float16", compile=True,
    )  # fmt: skip
    state = model.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, 1, T, T)}
    (root / "out").mkdir()
    contents = {
        "model": {prefix + name: tensor for name, tensor in state.items()},
        "optimizer": optimizer.state_dict(),
        "model_args": shape | {"vocab_size": vocab_size or len(CHARS)},
        "iter_num": 3,
        "best_val_loss": torch.tensor(2.5),
        "config": shape | keys,
    }
    torch.save(contents, root / "out/ckpt.pt")
    if vocab_size is None:
        write_meta(root / "data/cats")
        np.array(IDS[:9000], np.uint16).tofile(root / "data/cats/train.bin")
        np.array(IDS[9000:], np.uint16).tofile(root / "data/cats/val.bin")
    return model, optimizer


@pytest.mark.parametrize("bias, prefix", [(False, ""), (True, "_orig_mod."), (False, "module._orig_mod.")])
def test_same_logits_and_settings(tmp_path, bias, prefix):
    model, _ = nanogpt_checkout(tmp_path, bias, prefix)
    checkpoint = open_model(str(tmp_path / "out"))
    torch.testing.assert_close(logits(checkpoint, IDS[:T]), model(IDS[:T]))
    assert checkpoint.tokenizer.encode(TEXT) == IDS
    config = checkpoint.config
    assert (checkpoint.step, checkpoint.loop) == (3, {"best_val_loss": 2.5, "keeps_schedule": True})
    assert (config.learning_rate, config.always_save_checkpoint, config.dtype) == (1e-3, False, "auto")


@pytest.mark.parametrize("old_groups", [False, True])
def test_each_parameter_gets_its_own_adam_state(tmp_path, old_groups):
    model, optimizer = nanogpt_checkout(tmp_path, bias=True, old_groups=old_groups)
    checkpoint = open_model(str(tmp_path / "out/ckpt.pt"))
    assert len(checkpoint.optimizer) == len(list(model.parameters()))
    for name, state in checkpoint.optimizer.items():
        [parameter] = [p for p in model.parameters() if torch.equal(p, checkpoint.model[name])]
        torch.testing.assert_close(state, optimizer.state[parameter], atol=0, rtol=0)


def test_sampling_continues_the_bare_prompt_past_the_context(tmp_path, capsys):
    model, _ = nanogpt_checkout(tmp_path)
    ids = IDS[:7]
    for _ in range(20):
        ids.append(int(model(ids[-T:])[-1].argmax()))
    greedy = ["--temperature=0", "--max_new_tokens=20", "--num_samples=1", "--device=cpu", "--dtype=float32"]
    sample.main([f"--out_dir={tmp_path / 'out'}", f"--start={TEXT[:7]}", "--json", *greedy])
    assert json.loads(capsys.readouterr().out)["tokens"] == ids[7:]


def test_resume_continues_and_leaves_the_file_untouched(tmp_path):
    nanogpt_checkout(tmp_path)
    out = tmp_path / "out"
    before = (out / "ckpt.pt").read_bytes()
    for max_iters in (5, 6):  # from nanoGPT's file, then from ours
        train.main([f"--out_dir={out}", "--init_from=resume", f"--max_iters={max_iters}", "--compile=False"])
        resumed = newest_checkpoint(out)
        assert {resumed.step, *(int(state["step"]) for state in resumed.optimizer.values())} == {max_iters}
    assert (out / "ckpt.pt").read_bytes() == before


@pytest.mark.parametrize(
    "optimizer", [None, [{}, {}], {"state": {0: {"exp_avg": 0}}, "param_groups": [{"params": [0]}]}]
)
def test_without_its_adamw_a_run_is_a_start_and_is_not_resumed(tmp_path, optimizer):
    nanogpt_checkout(tmp_path)
    path = tmp_path / "out/ckpt.pt"
    torch.save(torch.load(path) | {"optimizer": optimizer}, path)
    assert f"--init_from={path}" in refusal(train.main, [f"--out_dir={path.parent}", "--init_from=resume"])
    assert open_model(str(path)).step == 3


def test_the_meta_beside_the_checkpoint_comes_first_and_must_fit(tmp_path):
    nanogpt_checkout(tmp_path)
    out = tmp_path / "out"
    write_meta(out, CHARS[::-1])
    assert open_model(str(out)).tokenizer.decode([0]) == CHARS[-1]
    write_meta(out, CHARS[1:])
    assert f"has {len(CHARS) - 1} tokens" in refusal(open_model, str(out))
    (out / "meta.pkl").unlink()
    (tmp_path / "data/cats/meta.pkl").unlink()
    assert "no meta.pkl" in refusal(open_model, str(out))


def test_no_meta_means_gpt2s_tokenizer(tmp_path):
    needs_hub("openai-community/gpt2")
    nanogpt_checkout(tmp_path, vocab_size=50304)
    checkpoint = open_model(str(tmp_path / "out"))
    assert checkpoint.tokenizer.encode("Hello world") == [15496, 995]
    assert (checkpoint.config.vocab_size, checkpoint.config.eos_id) == (50304, 50256)


def test_files_that_would_run_code_or_are_cut_off(tmp_path):
    nanogpt_checkout(tmp_path)
    path, mark = tmp_path / "out/ckpt.pt", tmp_path / "mark"
    path.with_name("meta.pkl").write_bytes(pickle.dumps({"itos": LeavesAMark(mark)}))
    assert "would run" in refusal(open_model, str(path))
    whole = path.read_bytes()
    torch.save(torch.load(path) | {"config": LeavesAMark(mark)}, path)
    assert "run code" in refusal(open_model, str(path))
    assert not mark.exists()
    for length in (0, 100, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        assert "cut off" in refusal(open_model, str(path))
