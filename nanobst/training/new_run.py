"""Begin a run at step 0: from new weights, or from those of another model, of the same kind or not."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nanobst import models
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import SHAPE_KEYS, Config
from nanobst.data.datasets import Dataset, load_dataset
from nanobst.errors import UserError, say, warn
from nanobst.interop.opening import open_model, warm_start
from nanobst.training.settling import fit_to_data, with_file_keys
from nanobst.user_files import SAVED

MODEL_KEYS = ("model", "use_bst", "file_keys")
_KEYS_OF_NEW_PARTS = ("bst_backward_layers", "bst_head_width", "bst_told_gaps", "bst_head_only_with_goal")


def begin(given: dict[str, Any]) -> tuple[Config, Dataset, Checkpoint | None]:
    name = given.get("init_from", "scratch")
    if name in ("scratch", "resume"):
        return *with_data(given, None), None

    source = open_model(name, given.get("n_head", 0))
    keys, start = keys_for_weights(given, source)
    config, dataset = with_data(keys, start)
    if models.is_same_kind(source.config, config):
        models.check_tensors(source.shapes(), models.tensor_shapes(config), name, config)
        return config, dataset, source
    return config, dataset, _what_fits(start, source, config)


def keys_for_weights(given: dict[str, Any], source: Checkpoint) -> tuple[dict[str, Any], Checkpoint]:
    """The user's keys with those that `source` decides, and its weights with as many encoders as are wanted."""
    wanted = given.get("model") or ("bst" if given.get("use_bst") else source.config.model_name)
    chosen = models.choose_model(Config(file_keys=given.get("file_keys")), wanted)
    is_same_kind, file_keys = models.is_same_kind(source.config, chosen), given.get("file_keys") or {}
    if is_same_kind:  # the model's own keys come with its weights
        file_keys = {
            key: value
            for key, value in (source.config.file_keys or {}).items()
            if key in (chosen.file_keys or {})
        } | file_keys
    elif not source.config.model.startswith(SAVED):  # the user's own file is not at hand to check against
        models.check_tensors(
            source.shapes(), models.tensor_shapes(source.config), given["init_from"], source.config
        )
    start = source if is_same_kind else _with_encoders_of(chosen, source, given)
    return given | _shape_keys(given, start) | {"model": chosen.model, "file_keys": file_keys or None}, start


def with_data(keys: dict[str, Any], start: Checkpoint | None) -> tuple[Config, Dataset]:
    config = with_file_keys(Config(**keys))
    keys = keys | {name: getattr(config, name) for name in MODEL_KEYS}
    if config.bst_head_only_with_goal and not config.freeze:
        warn("bst_head_only_with_goal never trains writing without a goal; freeze a trained forward encoder")
    dataset = load_dataset(config, None if start is None else start.tokenizer)
    if start is not None and dataset.required.get("block_size", 0) > start.config.context_size:
        raise UserError(
            f"this data needs block_size={dataset.required['block_size']}, "
            f"and the model has {start.config.context_size}"
        )
    return fit_to_data(Config(**(dataset.defaults | keys | dataset.required)), dataset), dataset


def _shape_keys(given: dict[str, Any], start: Checkpoint) -> dict[str, Any]:
    """The keys that the weights decide."""
    shape = {name: getattr(start.config, name) for name in SHAPE_KEYS}
    shape["document_mask"] = given.get("document_mask", shape["document_mask"])  # no weight depends on it
    usual_length = min(Config.block_size, start.config.block_size)
    shape["block_size"] = min(given.get("block_size", usual_length), start.config.context_size)
    if replaced := [f"{name}={value}" for name, value in shape.items() if given.get(name, value) != value]:
        say(f"{given['init_from']} decides the shape: {', '.join(replaced)}")
    return shape | {"gpt_mode": given.get("gpt_mode", start.config.gpt_mode)}


def _with_encoders_of(wanted: Config, source: Checkpoint, given: dict[str, Any]) -> Checkpoint:
    """One encoder becomes two copies of itself; of two, the forward one stays."""
    if wanted.use_bst == source.config.use_bst:
        return source
    plain = replace(source.config, model="", file_keys=None)
    if wanted.use_bst:
        plain = replace(plain, **{name: given[name] for name in _KEYS_OF_NEW_PARTS if name in given})
        return warm_start(Checkpoint(plain, source.tokenizer, source.model))
    weights = {name.removeprefix("forward_"): tensor for name, tensor in source.model.items()}
    return Checkpoint(replace(plain, use_bst=False), source.tokenizer, weights)


def _what_fits(start: Checkpoint, source: Checkpoint, config: Config) -> Checkpoint:
    """Only here may tensors be added or dropped, and each is named."""
    offered, wanted = start.shapes(), models.tensor_shapes(config)
    taken = {name for name in wanted if name in offered and models.fits(name, offered[name], wanted[name])}
    dropped = [
        name
        for name in source.shapes()
        if not {name, f"forward_{name}", name.removeprefix("forward_")} & taken
    ]
    new = [name for name in wanted if name not in taken]
    say(f"starting {config.model_name} from the weights of {source.config.model_name.removeprefix(SAVED)}")
    for what, names, among in (
        ("new, at their initial values", new, wanted),
        ("dropped", dropped, source.shapes()),
    ):
        if names:
            say(f"  {what}: {', '.join(_whole_stacks(names, among))}")
    if taken == offered.keys():
        return start
    return Checkpoint(start.config, start.tokenizer, {name: start.model[name] for name in taken})


def _whole_stacks(names: list[str], among: Iterable[str]) -> list[str]:
    """The names, with a whole encoder as `backward_encoder.*`."""
    partial = {name.partition(".")[0] for name in among if name not in names}
    stacks = {name.partition(".")[0] for name in names if ".blocks." in name} - partial
    return list(
        dict.fromkeys(f"{top}.*" if (top := name.partition(".")[0]) in stacks else name for name in names)
    )
