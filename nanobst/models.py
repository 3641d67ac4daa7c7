"""From a config to its model: find the class in model_NAME.py or the user's file, build it, give it weights."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanobst import check, user_files
from nanobst.config import BUILT_IN_ARCHS, Config
from nanobst.errors import UserError, warn
from nanobst.hardware import autocast
from nanobst.keys import keys_of, values_of
from nanobst.language_model import LanguageModel
from nanobst.nn.layers import replace_norms
from nanobst.randomness import derive_seed, seeded
from nanobst.user_files import model_schemas

Shapes = Mapping[str, tuple[int, ...]]


def model_class(config: Config) -> type[LanguageModel]:
    return _class_of(config.model_name)


def _class_of(name: str) -> type[LanguageModel]:
    return _only_subclass(name, "model", LanguageModel, "GPT, BST or LanguageModel")


def _name_in(keys: Mapping[str, Any]) -> str:
    return keys.get("model") or ("bst" if keys.get("use_bst") else "gpt")


def encoder_class(config: Config) -> Any:
    """The Encoder of the config's `arch`, or None for llama and gpt2, which are model_gpt.py's own."""
    if config.arch in BUILT_IN_ARCHS:
        return None
    return _only_subclass(config.arch, "arch", user_files.load_model_file("gpt").Encoder, "Encoder")


def _only_subclass(name: str, key: str, base: type, bases: str) -> Any:
    """Classes that it builds on may stand in the same file."""
    own = [kind for kind in user_files.classes_in(name, key) if issubclass(kind, base)]
    last = [kind for kind in own if not any(kind in other.__mro__[1:] for other in own)]
    if len(last) != 1:
        found = " and ".join(sorted(kind.__name__ for kind in last)) or "none"
        raise UserError(f"{name} must define one subclass of {bases}, and has {found}")
    return last[0]


def is_shipped(config: Config) -> bool:
    return config.model_name in user_files.shipped_models() and config.arch in BUILT_IN_ARCHS


SCORING_KEYS = {
    *("dataset", "val_dataset", "test_dataset", "val_fraction", "test_fraction", "val_keys", "test_keys"),
    *("split_like", "checker", "answer_length", "context_length", "prepare_batch"),
}


def model_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The model that these keys name: its files, spelt to be found again, and the values of their own keys."""
    name, arch = _name_in(keys), keys.get("arch", Config.arch)
    name, kind = user_files.shipped_name(name) or name, _class_of(name)
    values: dict[str, Any] = {}
    for schema in model_schemas(name, arch).values():
        values |= values_of(schema, keys.get("file_keys") or {})
    name, arch = (user_files.spelled(file) if file.lower().endswith(".py") else file for file in (name, arch))
    return {"model": name, "arch": arch, "use_bst": kind.reads_both_ways, "file_keys": values or None}


def choose_model(config: Config, **changes: Any) -> Config:
    """The config with these changes, and with its `model_keys`."""
    keys = vars(config) | changes
    chosen = model_keys(keys)
    chosen["file_keys"] = (keys["file_keys"] or {}) | (chosen["file_keys"] or {}) or None
    return Config(**keys | chosen)


def is_same_kind(config: Config, other: Config) -> bool:
    """A model's files may have been moved or edited. Their names say which kind it is."""
    return kind_of(config) == kind_of(other)


def kind_of(config: Config) -> str:
    model, arch = (
        Path(name.removeprefix(user_files.SAVED)).name for name in (config.model_name, config.arch)
    )
    return model if arch in BUILT_IN_ARCHS else f"{model} on {arch}"


def with_model(config: Config, name: str, arch: str = "", keys: Mapping[str, Any] | None = None) -> Config:
    """A checkpoint's config with the files that the user named, as any of their own must be, and their `keys`."""
    file_keys = {**(config.file_keys or {}), **(keys or {})}
    chosen = choose_model(
        config, model=name or config.model_name, arch=arch or config.arch, file_keys=file_keys
    )
    if not is_same_kind(config, chosen):
        warn(f"these weights were trained as {kind_of(config)}, and are used as {kind_of(chosen)}")
    if unknown := (keys or {}).keys() - own_keys(chosen):
        raise UserError(f"{kind_of(chosen)} has no key {min(unknown)}; drop it")
    return chosen


def with_default_keys(keys: Mapping[str, Any]) -> Config:
    """The config of these keys, and of the model's own defaults for the others."""
    defaults = _class_of(_name_in(keys)).default_keys(keys)
    if scoring := defaults.keys() & SCORING_KEYS - keys.keys():
        raise UserError(f"default_keys sets {min(scoring)}, which decides what is scored; use a config file")
    return Config(**{**defaults, **keys})


def with_keys_for_data(config: Config, splits: Sequence[Any]) -> Config:
    own = model_class(config).keys_for_data(config, splits)
    return replace(config, file_keys=(config.file_keys or {}) | own) if own else config


def own_keys(config: Config) -> set[str]:
    """Those that the files of the model and its architecture declare."""
    return {
        key for schema in model_schemas(config.model_name, config.arch).values() for key in keys_of(schema)
    }


def build_model(config: Config, pretrained: Mapping[str, Tensor] | None = None) -> LanguageModel:
    """A whole model as train.py starts it. Its `after_load` sees the `pretrained` weights, if there are any."""
    usual = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # torch.empty then gives NaN, so what stays empty is found
    try:
        model = _construct(config)
    finally:
        torch.set_deterministic_debug_mode(usual)
    with torch.no_grad():
        for name, p in model.named_parameters():
            if not p.is_meta and p.isnan().all():
                p.copy_(model.initial_weight(name, p.shape))
        for name, tensor in model.state_dict().items():
            if pretrained and name in pretrained:
                tensor.copy_(pretrained[name][: len(tensor)] if tensor.dim() else pretrained[name])
    _after_load(model)
    if not model.token_embedding.weight.is_meta:
        check.choose_losses(model)
        check.choose_to_skip_prompts(model)
    return model


def blank_model(config: Config, after_load: bool = True) -> LanguageModel:
    """A model for its shapes, or for weights that will replace all of its own. Those take no time and no memory."""
    with _SkipInitialValues() as skipping:
        model = _construct(config)
    if skipping.drew_others:  # what it drew may not be in a checkpoint, and depends on the draws before it
        model = _construct(config)
    if after_load and hasattr(model, "after_load"):
        for p in model.parameters():
            p.data.zero_()
        _after_load(model)
    return model


class _SkipInitialValues(TorchFunctionMode):
    """Inside, a new layer's weights stay memory that nothing has written to, which the system does not lend yet."""

    drew_others = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("kaiming_uniform_", "uniform_", "normal_"):
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                return tensor
        before = torch.get_rng_state()
        result = function(*args, **kwargs)
        self.drew_others |= not torch.equal(before, torch.get_rng_state())
        return result


def _construct(config: Config) -> LanguageModel:
    if config.model or config.arch not in BUILT_IN_ARCHS:
        config = choose_model(config)
    kind, stack = model_class(config), encoder_class(config)
    with torch.inference_mode(False), seeded(config.seed):
        model = kind(config)
    if stack and not any(isinstance(module, stack) for module in model.modules()):
        raise UserError(
            f"{config.model_name} builds encoders of its own; call make_encoder(config) there, or drop --arch"
        )
    for p in model.parameters():
        if p.dim() == 0:  # FSDP cannot shard a scalar, and one element broadcasts alike
            p.data = p.data.reshape(1)
    return model


def _after_load(model: Any) -> None:
    if hasattr(model, "after_load"):
        with torch.no_grad(), seeded(derive_seed(model.config.seed, "after_load")):
            model.after_load()


def model_from_weights(config: Config, weights: dict[str, Tensor]) -> LanguageModel:
    """A model for inference that uses these tensors as they are, with no copy."""
    model = blank_model(config)
    check_tensors(shapes_of(weights), shapes_of(model.state_dict()), "the checkpoint", config)
    is_tied = model.lm_head.weight is model.token_embedding.weight
    model.load_state_dict(weights, assign=True)
    if is_tied:
        model.lm_head.weight = model.token_embedding.weight
    return model.eval()


def model_for_decoding(
    config: Config, weights: dict[str, Tensor], device: torch.device, dtype: torch.dtype
) -> LanguageModel:
    """Decoding is bound by reading the weights, so the blocks' are cast once. All else stays in float32, as under
    FSDP, so the logits are in float32 whatever a model's `predict` does.
    """
    model = model_from_weights(config, weights)
    for block in model.blocks() if dtype != torch.float32 else []:
        replace_norms(block.to(device, dtype))
        block.forward = autocast(device, dtype)(block.forward)
    return model.to(device)


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The state dict that a model of this config has. It takes no memory to find out."""
    return shapes_of(blank_model(config).state_dict())


def shapes_of(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def fits(name: str, saved: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """A table of positions may be longer than the model's, and is then cropped."""
    is_cropped = name.endswith("position_embedding.weight") and saved[1:] == wanted[1:] and saved > wanted
    return saved == wanted or is_cropped


def check_tensors(saved: Shapes, wanted: Shapes, source: str, config: Config) -> None:
    """Refuse weights that are not exactly the model's."""
    faults = []
    if missing := wanted.keys() - saved.keys():
        faults.append(f"lacks {listed(missing)}")
    if spare := saved.keys() - wanted.keys():
        faults.append(f"has {listed(spare)}, which the model has no place for")
    if misfits := [name for name in wanted if name in saved and not fits(name, saved[name], wanted[name])]:
        faults.append(
            f"has {misfits[0]} of shape {saved[misfits[0]]}, where the model's is {wanted[misfits[0]]}"
        )
    if faults:
        raise UserError(
            f"{source} does not fit the model {config.model_name}: it {' and '.join(faults)}; use the code and keys "
            "that trained it, or start another kind of model from it with train.py --init_from=RUN --model=OTHER"
        )


def listed(names: Collection[str], most: int = 6) -> str:
    return ", ".join(sorted(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def warn_of_loose_layers(model: LanguageModel) -> None:
    """Only blocks are compiled, and sharded one by one."""
    in_blocks = {p for block in model.blocks() for p in block.parameters()}
    if any(in_blocks.isdisjoint(encoder.parameters()) for encoder in model.encoders()):
        warn(
            "an encoder has no blocks, so it is neither compiled nor sharded by layer; list its layers in `blocks`"
        )
