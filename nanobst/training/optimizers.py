"""AdamW for everything, or Muon for the hidden matrices and AdamW for the rest."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.optim import Optimizer

from nanobst.config import Config
from nanobst.errors import UserError, warn
from nanobst.hardware import has_fast_bfloat16
from nanobst.world import local


class BatchedMuon(torch.optim.Muon):
    """torch's Muon (Jordan et al., 2024), run on all matrices of one shape at once.

    Sharded, a stack costs two collectives: one deals whole matrices out to the ranks, one brings the shards back.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for p in group["params"]:
                if p.grad is not None:
                    by_shape[p.shape].append(p)
            for shape, params in by_shape.items():
                gradients = [local(p.grad) for p in params]
                momenta = [local(self.state[p]["momentum_buffer"]) for p in params]
                torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
                nesterov = torch.stack(torch._foreach_lerp(gradients, momenta, group["momentum"]))
                updates = _orthogonalize_shards(nesterov, params[0], group).float().unbind()

                weights = [local(p) for p in params]
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                # Scaled to the RMS of an AdamW update, so that one learning rate serves both.
                torch._foreach_add_(weights, updates, alpha=-group["lr"] * 0.2 * math.sqrt(max(shape)))


def _orthogonalize_shards(stack: Tensor, like: Tensor, group: dict[str, Any]) -> Tensor:
    stack = stack.to(torch.bfloat16 if has_fast_bfloat16(stack.device) else torch.float32)
    if not isinstance(like, DTensor):
        return _orthogonalize(stack, group)
    mesh, (rows, columns) = like.device_mesh, like.shape
    by_row = [Shard(1) if placement.is_shard() else placement for placement in like.placements]
    by_matrix = like.placements  # Shard(0), which on a stack means whole matrices

    def move(x: Tensor, source: Any, target: Any) -> Tensor:
        shape, stride = torch.Size([len(stack), rows, columns]), (rows * columns, columns, 1)
        spread = DTensor.from_local(x.contiguous(), mesh, source, shape=shape, stride=stride)
        return spread.redistribute(mesh, target).to_local()

    return move(_orthogonalize(move(stack, by_row, by_matrix), group), by_matrix, by_row)


def _orthogonalize(stack: Tensor, group: dict[str, Any]) -> Tensor:
    """Newton-Schulz steps that push each (rows, columns) matrix's singular values towards 1."""
    a, b, c = group["ns_coefficients"]
    tall = stack.size(1) > stack.size(2)
    x = stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    x = x.mT.contiguous() if tall else x
    # The Gram matrix squares the rounding errors, which 16 bits cannot bear, and only an oblong matrix gains by it.
    if group.get("on_gram") and x.dtype == torch.float32 and x.size(2) >= 2 * x.size(1):
        x = _steps_as_one_matrix(x @ x.mT, group) @ x
    else:
        for _ in range(group["ns_steps"]):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT.contiguous() if tall else x


def _steps_as_one_matrix(gram: Tensor, group: dict[str, Any]) -> Tensor:
    """Each step multiplies x by a polynomial in x @ x.mT. Their product takes only small, square matrices."""
    a, b, c = group["ns_coefficients"]

    def polynomial(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        return factor

    product = factor = polynomial(gram)
    for _ in range(group["ns_steps"] - 1):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        product = factor @ product
    return product


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern is a parameter's name or that of a module above it, and may hold * and ?."""
    named = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [name for name in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not matches:
            tops = ", ".join(dict.fromkeys(name.partition(".")[0] for name in named))
            raise UserError(f"freeze={pattern} matches no weight; their names begin with {tops}")
        for name in matches:
            named[name].requires_grad_(False)
    if not any(p.requires_grad for p in named.values()):
        raise UserError(f"freeze={','.join(patterns)} leaves no weight to train; freeze fewer")


def _tables(model: nn.Module) -> dict[Tensor, str]:
    """Each embedding and output layer, with the key of its rate. A matrix that is both counts as an embedding."""
    embeddings = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
    tables: dict[Tensor, str] = {}
    for name, p in model.named_parameters():
        if p in embeddings or name.endswith("embedding.weight"):
            tables[p] = "embedding_learning_rate"
        elif name.endswith("lm_head.weight"):
            tables[p] = "output_learning_rate"
    return tables


def sort_parameters(model: nn.Module, config: Config) -> tuple[list[nn.Parameter], ...]:
    """Those that train: Muon's, AdamW's with weight decay, and AdamW's without."""
    tables = _tables(model)
    hidden, decayed, undecayed = [], [], []
    for p in model.parameters():
        if not p.requires_grad:
            continue
        if p.dim() < 2:
            undecayed.append(p)
        elif config.optimizer == "muon" and p.dim() == 2 and p not in tables:
            hidden.append(p)
        else:
            decayed.append(p)
    return hidden, decayed, undecayed


def build_optimizers(model: nn.Module, config: Config, saved_rates: Sequence[float] = ()) -> list[Optimizer]:
    """Their state is allocated at once, so that a checkpoint can be loaded straight into it."""
    hidden, decayed, undecayed = sort_parameters(model, config)
    rate, decay, tables = config.learning_rate, config.weight_decay, _tables(model)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
    for name in "embedding_learning_rate", "output_learning_rate":
        if (own_rate := getattr(config, name)) is None:
            continue
        if own := [p for p in decayed if tables.get(p) == name]:
            groups[0]["params"] = [p for p in groups[0]["params"] if tables.get(p) != name]
            groups.append({"params": own, "lr": own_rate, "rate_factor": own_rate / rate})
        else:
            warn(f"{name} is ignored, since its weights are frozen or tied to others")
    adamw = torch.optim.AdamW(groups, rate, (config.beta1, config.beta2), weight_decay=decay, fused=True)
    for p in decayed + undecayed:
        step = torch.zeros((), device=p.device)
        adamw.state[p] = {"step": step, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
    optimizers: list[Optimizer] = [adamw]

    if hidden:
        factor = 1.0 if config.muon_learning_rate is None else config.muon_learning_rate / rate
        group = {"params": hidden, "rate_factor": factor, "on_gram": config.muon_on_gram}
        muon = BatchedMuon(
            [group], rate * factor, decay, config.muon_momentum, adjust_lr_fn="match_rms_adamw"
        )
        muon.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in hidden})
        optimizers.append(muon)
    elif config.muon_learning_rate is not None and config.optimizer != "muon":
        warn(f"muon_learning_rate is ignored with optimizer={config.optimizer}")
    for group, saved_rate in zip(parameter_groups(optimizers), saved_rates, strict=False):
        group["lr"] = saved_rate
    return optimizers


def parameter_groups(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def state_by_name(model: nn.Module, optimizers: list[Optimizer]) -> dict[str, dict[str, Tensor]]:
    """The optimizers' live tensors under parameter names, which do not depend on groups or ranks."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    return {names[p]: dict(state) for optimizer in optimizers for p, state in optimizer.state.items()}
