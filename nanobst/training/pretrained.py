"""Start a new run from the weights of another model, of the same kind or not."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nanobst import models
from nanobst.checkpoint.format import Checkpoint, Weights
from nanobst.config import BUILT_IN_ARCHS, SHAPE_KEYS, Config
from nanobst.data import contamination
from nanobst.data.datasets import Dataset
from nanobst.errors import UserError, say
from nanobst.interop.adapters import NEW_ROWS, lora_layers, with_lora_merged
from nanobst.interop.opening import open_model, warm_start
from nanobst.keys import keys_with
from nanobst.tokenizer.base import Tokenizer
from nanobst.training.optimizers import freeze
from nanobst.user_files import SAVED

# Of the usual distance between two rows. SmolLM2-135M's <|im_end|> has a row within 0.01, and its Instruct's in 0.1.
TWIN_DISTANCE = 0.03


def open_source(name: str, given: dict[str, Any]) -> Checkpoint:
    return open_model(name, given.get("n_head", 0))


def shape_keys(given: dict[str, Any], source: Checkpoint) -> tuple[dict[str, Any], Checkpoint]:
    """The user's keys with those that `source` decides, and its weights with as many encoders as are wanted."""
    base, file_keys = source.config, given.get("file_keys") or {}
    model = given.get("model") or ("bst" if given.get("use_bst") else base.model_name)
    arch = given.get("arch", base.arch)
    arch = base.arch if {arch, base.arch} <= set(BUILT_IN_ARCHS) else arch
    chosen = Config(**models.model_keys({"model": model, "arch": arch, "file_keys": file_keys}))
    is_same_kind, start = models.is_same_kind(base, chosen), source
    if is_same_kind or base.arch not in BUILT_IN_ARCHS:  # the files' own keys come with the weights
        own = models.own_keys(chosen)
        file_keys = {key: value for key, value in (base.file_keys or {}).items() if key in own} | file_keys
    if not is_same_kind:
        if models.is_shipped(base):  # a user's own file is not at hand to check against
            models.check_tensors(source.shapes(), models.tensor_shapes(base), given["init_from"], base)
        start = _with_encoders_of(chosen, with_lora_merged(source), given)

    shape = {name: getattr(start.config, name) for name in SHAPE_KEYS} | {"arch": arch}
    shape["document_mask"] = given.get("document_mask", shape["document_mask"])  # no weight depends on it
    usual_length = min(Config.block_size, start.config.block_size)
    shape["block_size"] = min(given.get("block_size", usual_length), start.config.context_size)
    if replaced := [f"{name}={value}" for name, value in shape.items() if given.get(name, value) != value]:
        say(f"{given['init_from']} decides the shape: {', '.join(replaced)}")
    inherited = {"gpt_mode": start.config.gpt_mode}
    if source.loop or base.dataset != Config.dataset:  # an imported model has no split to keep
        inherited |= contamination.split_keys_after(base, given)
    return inherited | given | shape | {"model": chosen.model, "file_keys": file_keys or None}, start


def _with_encoders_of(wanted: Config, source: Checkpoint, given: dict[str, Any]) -> Checkpoint:
    """One encoder becomes two copies of itself; of two, the forward one stays."""
    if wanted.use_bst == source.config.use_bst:
        return source
    plain = replace(source.config, model="", file_keys=None)
    if wanted.use_bst:
        given = models.model_class(wanted).default_keys(given | {"n_embd": plain.n_embd}) | given
        new_parts = {name: given[name] for name in keys_with(Config, "new_part") if name in given}
        gpt = Checkpoint(replace(plain, **new_parts), source.tokenizer, source.model)
        if plain.arch not in BUILT_IN_ARCHS:  # the user has named its file, so it may be run
            gpt.config = replace(gpt.config, arch=wanted.arch, file_keys=source.config.file_keys)
        return warm_start(gpt)
    weights = {name.removeprefix("forward_"): tensor for name, tensor in source.model.items()}
    return Checkpoint(replace(plain, use_bst=False), source.tokenizer, weights)


def weights_for(
    config: Config, dataset: Dataset, source: Checkpoint, start: Checkpoint
) -> tuple[Checkpoint | None, Weights | None]:
    """The checkpoint to load if the model is of its kind, or else the weights that the model takes of `start`."""
    is_same_kind = models.is_same_kind(source.config, config)
    if dataset.tokenizer.vocab_size > start.tokenizer.vocab_size:
        is_same_kind &= not lora_layers(start)  # its adapters are merged, and new ones take in the new rows
        start = _with_new_rows(config, with_lora_merged(start), dataset.tokenizer, is_same_kind)
    weights = None if is_same_kind else _weights_taken(config, source, start)
    _refuse_frozen_twins(config, start, dataset)
    return start if is_same_kind else None, weights


def _with_new_rows(config: Config, start: Checkpoint, tokenizer: Tokenizer, is_same_kind: bool) -> Checkpoint:
    """A new token's row is the mean of the others, so its logit is their mean, and it adds under 1 / V to a loss."""
    old, rows, weights = start.tokenizer, start.config.vocab_size, dict(start.model)
    added, first = config.vocab_size - rows, old.plain_size  # no row is added if its padding has room
    wider = models.blank_model(replace(config, vocab_size=config.vocab_size + 1), after_load=is_same_kind)
    for name, wide in wider.state_dict().items():  # what grows with the vocabulary has a row for each token
        table = weights.get(name, torch.empty(0))
        if wide.dim() and rows <= len(table) == len(wide) - added - 1:
            weights[name] = torch.cat([table[:rows], table[:1].expand(added, *table.shape[1:]), table[rows:]])
            weights[name][first : tokenizer.vocab_size] = table[:first].mean(dim=0)
            if old.fim_id is not None:  # it is always the last token
                weights[name][tokenizer.fim_id] = table[old.fim_id]
    new = [repr(tokenizer.decode([first + n])) for n in range(tokenizer.vocab_size - old.vocab_size)]
    say(f"new tokens: {models.listed(new, 20)}")
    return Checkpoint(replace(start.config, vocab_size=config.vocab_size), tokenizer, weights)


def _weights_taken(config: Config, source: Checkpoint, start: Checkpoint) -> Weights:
    """Only here may tensors be added or dropped, and each is named."""
    model = models.blank_model(config, after_load=False)
    offered, wanted = start.shapes(), models.shapes_of(model.state_dict())
    taken = {
        name: name for name in wanted if name in offered and models.fits(name, offered[name], wanted[name])
    }
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    spare, lacking = ({n: shape for n, shape in each.items() if n not in taken} for each in (offered, wanted))
    wrapped = _wrapped(spare, lacking, frozen)
    taken |= wrapped

    used, merged = set(taken.values()), tuple(f"{layer}." for layer in lora_layers(source))
    dropped = [n for n in source.shapes() if not {n, f"forward_{n}", n.removeprefix("forward_")} & used]
    dropped = [name for name in dropped if not (name.startswith(merged) or (merged and name in NEW_ROWS))]
    if dropped and not models.is_shipped(source.config):
        _refuse_lost_adapter(config, source, dropped)
    new = [name for name in wanted if name not in taken]
    say(f"starting {models.kind_of(config)} from the weights of {models.kind_of(source.config)}")
    if merged:
        say(f"  merged into their layers: {len(merged)} adapters")
    if wrapped:
        say(f"  under other names: {models.listed([f'{old} as {name}' for name, old in wrapped.items()], 2)}")
    if new:
        say(f"  new, at their initial values: {_with_whole_stacks(new, wanted)}")
    if dropped:
        say(f"  dropped: {_with_whole_stacks(dropped, source.shapes())}")
    return {name: start.model[old] for name, old in taken.items()}


def _refuse_lost_adapter(config: Config, source: Checkpoint, dropped: list[str]) -> None:
    """A model's own head may go. What it added inside a part that stays may not, and nor may all that it trained."""
    own = source.config
    arch = own.arch if own.arch in BUILT_IN_ARCHS else "llama"
    plain = models.tensor_shapes(replace(own, model="", arch=arch, file_keys=None))
    parts = {name.partition(".")[0] for name in plain}
    parts &= {name.partition(".")[0] for name in source.shapes() if name not in dropped}
    added = set(dropped) - plain.keys()
    trained = {name.partition("/")[0] for name in source.shapes("optimizer")}
    lost = {name for name in added if name.partition(".")[0] in parts or (trained and trained <= added)}
    if lost:
        flags = f"--model={own.model_name}" + f" --arch={own.arch}" * (own.arch != arch)
        raise UserError(
            f"{models.kind_of(config)} has no place for {models.listed(lost, 2)}, and without them these weights "
            f"are another model; start from what `python convert.py {config.init_from} {flags.replace(SAVED, '')} "
            "--to=gpt --out=merged.pt` merges, or keep the model and its architecture"
        )


def _refuse_frozen_twins(config: Config, start: Checkpoint, dataset: Dataset) -> None:
    """Tokens that a base model never saw, such as the end of a turn, have one row of its output layer between them.

    While that layer is frozen, no other can learn to choose among them.
    """
    model = models.blank_model(config)
    freeze(model, config.freeze)
    trains = any(p.requires_grad for p in model.lm_head.parameters())
    if trains or config.eval_only or "lm_head.weight" not in start.shapes():
        return
    tokenizer, rows = dataset.tokenizer, dataset.train.training_rows(config.seed, np.arange(256))
    table = start.model["lm_head.weight"][: tokenizer.vocab_size]
    new = config.new_token_ids  # they all start alike, unless a table of their own trains, as in LoRA
    if any(p.requires_grad and name in NEW_ROWS for name, p in model.named_parameters()):
        new = ()
    taught = rows.tokens[:, 1:][rows.scored].unique().tolist()
    for token in (token for token in taught if tokenizer.is_special(token) or token in new):
        distances = (table - table[token]).norm(dim=1)
        if twins := int((distances <= TWIN_DISTANCE * distances.quantile(0.9)).sum()) - 1:
            raise UserError(
                f"this data teaches {tokenizer.spell([token])}, which the frozen lm_head cannot tell from {twins} "
                "other tokens; unfreeze lm_head, and a token_embedding that is tied to it: take them out of --freeze, "
                "or call self.lm_head.requires_grad_() in after_load, as examples/lora.py does with --lora_train_output"
            )


def _wrapped(offered: models.Shapes, wanted: models.Shapes, frozen: set[str]) -> dict[str, str]:
    """New name -> old, for layers that a wrapper has moved, as from qkv.weight to qkv.base.weight or back."""

    def is_inside(name: str, longer: str) -> bool:
        parts, layer = iter(longer.split(".")), name.rpartition(".")[0]
        is_within_layer = bool(layer) and longer.startswith(f"{layer}.")
        return is_within_layer or all(part in parts for part in name.split("."))

    found = {}
    for old, shape in offered.items():
        places = [
            new for new in wanted if wanted[new] == shape and (is_inside(old, new) or is_inside(new, old))
        ]
        places = [new for new in places if new in frozen] or places  # an adapter may have its base's shape
        if len(places) == 1 and places[0] not in found:
            found[places[0]] = old
    for old in offered.keys() - set(found.values()):
        layer = old.rpartition(".")[0] + "."
        if stuck := [new for new in wanted if new.startswith(layer) and new in frozen and new not in found]:
            raise UserError(
                f"{old} has no place in this model, and {stuck[0]} would stay frozen at its initial values; "
                "wrap pretrained layers in the model's after_load method"
            )
    return found


def _with_whole_stacks(names: list[str], among: Iterable[str]) -> str:
    """The names, with a whole encoder as `backward_encoder.*`."""
    partial = {name.partition(".")[0] for name in among if name not in names}
    stacks = {name.partition(".")[0] for name in names if ".blocks." in name} - partial
    shown = [f"{top}.*" if (top := name.partition(".")[0]) in stacks else name for name in names]
    return ", ".join(dict.fromkeys(shown))
