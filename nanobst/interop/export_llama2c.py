"""Write the model.bin (legacy version 0) and tokenizer.bin that llama2.c's run.c reads."""

import struct
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from nanobst.atomic import atomic_file
from nanobst.checkpoint.format import Checkpoint
from nanobst.errors import UserError, say
from nanobst.interop.weight_names import LLAMA, mlp_width, to_theirs
from nanobst.tokenizer.base import Tokenizer

START_ID = 1  # run.c feeds this id first, and stops when it comes up again
FIRST_BYTE_ID = 3  # a character that is no token becomes the ids of its bytes plus this
NEVER_MERGE = -1e10  # run.c merges only above this score


def llama2c_files(out: Path) -> list[Path]:
    """`out` is the model file if it ends in .bin, else a folder for both."""
    model = out if out.suffix == ".bin" else out / "model.bin"
    if model.name == "tokenizer.bin":
        raise UserError("--out names the model's file, and tokenizer.bin goes beside it; choose another name")
    return [model, model.with_name("tokenizer.bin")]


def write_llama2c(out: Path, checkpoint: Checkpoint) -> None:
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    for broken, reason in [
        (config.arch != "llama", "arch='gpt2' (LayerNorm, learned positions, GELU)"),
        (config.bias, "bias=True"),
        (config.qkv_bias, "qkv_bias=True"),
        (config.token_shift, "token_shift=True"),
        (config.qk_norm, "qk_norm=True"),
        (config.head_size * config.n_head != config.n_embd, "its own attention_head_size"),
        (bool(config.rope_scaling), "rope_scaling"),
        (config.rope_base != 10000, f"rope_base={config.rope_base:g} (it is fixed at 10000)"),
        (config.norm_eps != 1e-5, f"norm_eps={config.norm_eps:g} (it is fixed at 1e-5)"),
        (config.eos_id < 0, "a vocabulary with no EOS to start from"),
        (tokenizer.vocab_size <= START_ID, "a vocabulary of one token"),
    ]:
        if broken:
            raise UserError(f"llama2.c cannot express {reason}; use --to=hf, or train without it")

    start = tokenizer.prompt_prefix[0] if tokenizer.prompt_prefix else config.eos_id
    pieces = [tokenizer.token_bytes(i) for i in range(tokenizer.vocab_size)]
    if b" " not in pieces:
        raise UserError("run.c puts a space before each prompt, and this vocabulary has none; use --to=hf")
    order = renumbering(pieces, start)
    # run.c's id 1 both starts and ends a text. So it is read as the BOS, and predicted as the EOS.
    predicted = [{start: config.eos_id, config.eos_id: start}.get(i, i) for i in order]
    is_tied = config.tied and predicted == order
    if differences := list(_differences(tokenizer)):
        say(f"the weights are exact, but run.c {', and '.join(differences)}")

    model_path, tokenizer_path = llama2c_files(out)
    model_path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(tokenizer_path) as file:
        file.write(_tokenizer_bin(pieces, order, special={start, config.eos_id, tokenizer.fim_id}))
    with atomic_file(model_path) as file:
        shape = config.n_embd, mlp_width(checkpoint.model), config.n_layer, config.n_head, config.kv_heads
        file.write(struct.pack("<7i", *shape, len(order) if is_tied else -len(order), config.context_size))
        for tensor in _tensors(checkpoint, order, [] if is_tied else predicted):
            file.write(tensor.numpy().astype("<f4", copy=False).tobytes())


def renumbering(pieces: list[bytes], start: int) -> list[int]:
    """Our id for each of run.c's. A model's padding rows are left out, since run.c would sample them."""
    placed = {START_ID: start}
    by_byte = {piece[0]: i for i, piece in [*enumerate(pieces)][::-1] if len(piece) == 1 and i != start}
    if len(by_byte) == 256:  # with only 257 ids, 0xFE and 0xFF move to the front; UTF-8 never uses them
        placed |= {FIRST_BYTE_ID + b: i for b, i in by_byte.items() if FIRST_BYTE_ID + b < len(pieces)}
    rest = iter(sorted(set(range(len(pieces))) - set(placed.values())))
    return [placed[new] if new in placed else next(rest) for new in range(len(pieces))]


def _differences(tokenizer: Tokenizer) -> Iterator[str]:
    """From sample.py. These are written into run.c, and no file can change them."""
    if not tokenizer.makes_up_space:
        yield "reads -i PROMPT as --start=' PROMPT' (remove the dummy prefix in its encode() to avoid that)"
    if tokenizer.kind not in ("char", "byte"):
        yield "splits no words before it merges pairs, so a prompt may get other ids than in training"
    if len(tokenizer.end_ids) > 1:
        yield "stops only at the first of this model's end tokens"


def _tokenizer_bin(pieces: list[bytes], order: list[int], special: set[int | None]) -> bytes:
    last = {piece: i for i, piece in enumerate(pieces)}  # SentencePiece has "A" as a byte, then as a word
    entries, longest = [], 0
    for i in order:
        piece = pieces[i]
        if len(piece) == 1 and (not 0 < piece[0] < 128 or last[piece] != i):  # no C string, or a second one
            piece = b"<0x%02X>" % piece[0]
        score = NEVER_MERGE if i in special else -i  # BPE numbers its tokens in the order of their merges
        entries.append(struct.pack("<fI", score, len(piece)) + piece)
        longest = max(longest, len(piece))
    return struct.pack("<I", longest) + b"".join(entries)


def _tensors(checkpoint: Checkpoint, order: list[int], predicted: list[int]) -> Iterator[Tensor]:
    """In the file's order: each kind for all layers, then the next kind."""
    config, D = checkpoint.config, checkpoint.config.head_size
    tensors = to_theirs(checkpoint.model, LLAMA, config)
    yield tensors["model.embed_tokens.weight"][order]
    attention = [f"self_attn.{letter}_proj" for letter in "qkvo"]
    mlp = [f"mlp.{name}_proj" for name in ("gate", "down", "up")]
    for kind in ["input_layernorm", *attention, "post_attention_layernorm", *mlp]:
        for layer in range(config.n_layer):
            tensor = tensors[f"model.layers.{layer}.{kind}.weight"]
            if kind.endswith(("q_proj", "k_proj")):  # we turn dimension k with k + D/2, run.c 2k with 2k + 1
                tensor = tensor.unflatten(0, (-1, 2, D // 2)).transpose(1, 2)
            yield tensor
    yield tensors["model.norm.weight"]
    angles = torch.outer(torch.arange(config.context_size), config.rope_base ** -(torch.arange(0, D, 2) / D))
    yield from (angles.cos(), angles.sin())  # run.c skips these, but counts on their being there
    yield checkpoint.model["lm_head.weight"][predicted]  # no rows, if it is the embedding
