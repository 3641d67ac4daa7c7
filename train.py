"""Train a GPT, a Belief State Transformer, or a model of your own.

    python train.py config/quickstart.py
    python train.py config/text_cpu.py --dataset=my_text.txt --model=bst
    torchrun --nproc_per_node=8 train.py config/train_gpt2.py

Config files and --key=value flags apply left to right. A step trains on
batch_size * gradient_accumulation_steps sequences, the same ones on any
number of ranks.
"""

from nanobst.config import ALIASES, Config
from nanobst.prelude import before_imports

if __name__ == "__main__":
    before_imports(Config, __doc__, ALIASES)

import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel

from nanobst import atomic, hardware, models, user_files
from nanobst.batch import Inputs, named_losses
from nanobst.checkpoint import run_folder
from nanobst.checkpoint.run_folder import BEST, LATEST, POINTERS, RECOVERY
from nanobst.checkpoint.saving import Saver
from nanobst.data.datasets import Dataset
from nanobst.data.feed import takes_any_width, training_steps
from nanobst.errors import run_script, say, warn
from nanobst.evaluation.referee import Stopped
from nanobst.keys import Setting
from nanobst.language_model import LanguageModel
from nanobst.nn import layers
from nanobst.overrides import read_overrides
from nanobst.randomness import reseed
from nanobst.training import flops, startup
from nanobst.training.hooks import Callbacks, call_lr_schedule, stop_requests
from nanobst.training.log import Log
from nanobst.training.optimizers import build_optimizers, freeze, parameter_groups, state_by_name
from nanobst.training.progress import Progress
from nanobst.training.validation import Validator
from nanobst.world import (
    World,
    backend_for,
    choose_parallelism,
    is_one_of_several,
    limit_waits,
    rendezvous,
    whole,
)

MEMORY_KEYS = (
    "lower batch_size (and raise gradient_accumulation_steps to match), block_size or pair_batch_size, "
    "or set activation_checkpointing=True"
)


@dataclass
class Run:
    """What the functions below share."""

    config: Config
    world: World  # this process's device, and its place among the ranks
    dtype: torch.dtype
    dataset: Dataset
    model: LanguageModel
    wrapped: nn.Module  # what a training step calls: the model itself, or DDP around it
    optimizers: list[torch.optim.Optimizer]
    progress: Progress  # the step, the place in the data and the metrics; checkpoints hold it
    validator: Validator
    log: Log
    saver: Saver  # writes checkpoints in the background
    callbacks: Callbacks
    wants_to_stop: Callable[[], bool]  # whether this rank has had a signal
    saved_step: int
    kept: set[str] = field(default_factory=set)  # checkpoints that rotation need not look at again


# ---- The loop


def train(run: Run) -> None:
    """Train to the end. After a signal, all ranks raise Stopped between two steps or inside a validation."""
    config, world, progress = run.config, run.world, run.progress
    # For each step: how many sequences it has, and this rank's share of them as micro-batches.
    # Each comes with the inputs that `model.plan` has made of it on the CPU, a step ahead.
    steps = training_steps(run.model, run.dataset.train, progress.sequences, world)
    while True:
        if validation_is_due(run):
            validate(run)
        if progress.is_finished(config):
            return

        started = hardware.training_clock()
        reseed(world.device, config.seed, progress.step, world.rank)  # so no random state needs saving
        sequences, micro_batches = next(steps)
        totals = train_step(run, [inputs for _, inputs in micro_batches])
        seconds = hardware.training_clock() - started
        if config.max_seconds:  # ranks must agree on when the time is up
            seconds = world.broadcast(seconds)
        progress.advance(totals, sequences, seconds, config.log_interval)

        run.callbacks.batch = micro_batches[-1][0]
        run.callbacks.call("on_train_batch_end", progress.metrics)  # they still see the gradients
        run.model.zero_grad()
        run.log.show_progress()
        if every(config.log_interval, progress.step) and not validation_is_due(run):
            run.log.row(progress.metrics)

        run.saver.check()  # raises if a save has failed in the background
        if totals["_stop"]:
            raise Stopped
        if totals["_save"] or every(config.save_recovery_checkpoint, progress.step):
            save_recovery(run)


def train_step(run: Run, micro_batches: list[Inputs]) -> dict[str, float]:
    """One update. Returns the step's figures over all ranks: train_loss, grad_norm, tokens and so on."""
    config, world, model, progress = run.config, run.world, run.model, run.progress
    if config.decay_lr:
        lr = get_lr(config, progress)
        for group in parameter_groups(run.optimizers):
            group["lr"] = lr * group.get("rate_factor", 1)  # Muon's peak may differ from AdamW's

    # The loss is a mean over the terms of all micro-batches on all ranks. Each has `inputs.count` of them:
    # a GPT's scored tokens, or a BST's rows. `sizes` gives that as "terms", beside what FLOPs are charged by.
    own_counts: Counter[str] = Counter()
    for inputs in micro_batches:
        own_counts.update(flops.sizes(model, inputs, progress.flop_rates))
    counts = world.sum_counts(own_counts)
    terms = counts["terms"].clamp(min=1)
    # In float16, a scaled loss keeps small gradients from vanishing.
    loss_scale = progress.loss_scale if run.dtype == torch.float16 else 1.0
    scale = loss_scale * world.size / terms.float()  # DDP and FSDP divide the gradients by world.size

    # Forward and backward, accumulating the gradients. The model returns its summed loss times `scale`.
    losses: dict[str, Tensor] = {}
    for micro_step, inputs in enumerate(micro_batches):
        sync_gradients(run.wrapped, on=micro_step == len(micro_batches) - 1, reshard=bool(config.reshard))
        inputs = inputs.to(world.device)
        for name in inputs.counts:  # a GPT and a BST have none; a further loss may have terms of its own
            inputs.ratios[name] = (terms / counts[f"_terms of {name}"].clamp(min=1)).float()
        with hardware.autocast(world.device, run.dtype):
            output = named_losses(run.wrapped(inputs, scale))
        output["loss"].backward()
        for name, loss in output.items():
            share = loss.detach().float() / (loss_scale * world.size)
            losses[f"train_{name}"] = losses.get(f"train_{name}", 0) + share

    # Unscale, and clip by one norm over all parameters. Under FSDP, `whole` gathers it from the shards.
    if loss_scale != 1:
        torch._foreach_div_([p.grad for p in model.parameters() if p.grad is not None], loss_scale)
    limit = config.grad_clip or math.inf
    grad_norm = whole(nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=world.device.type != "mps"))

    # The step's only wait for the device. All ranks read the same numbers, so they decide alike.
    save_is_due = 0 < config.save_recovery_minutes <= run.saver.minutes_since_save
    figures = counts | world.sum_counts({"_stop": run.wants_to_stop(), "_save": save_is_due})
    figures |= world.sum_each(losses) | {"grad_norm": grad_norm}
    totals = dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True))

    # Update, unless the loss or a gradient is not finite. A skipped step still counts, and five in a row stop
    # the run. In float16, an overflow only halves the loss scale, which doubles again after 2,000 good steps.
    if progress.accept_update(totals["train_loss"], totals["grad_norm"], run.dtype == torch.float16):
        for optimizer in run.optimizers:
            optimizer.step()
        model.after_step()
    return totals | {
        "lr": float(run.optimizers[0].param_groups[0]["lr"]),
        "flops": flops.of_step(totals, progress.flop_rates),
        "peak_memory": hardware.peak_memory(world.device),
    }


def get_lr(config: Config, progress: Progress) -> float:
    """A linear warm-up, a fall to min_lr at lr_decay_iters, and then that floor.

    Left out, the warm-up is a tenth of the run, up to 2,000 steps; the fall ends with the run or its budget;
    and min_lr is a tenth of the peak, up to 6e-5.
    """
    step, schedule = progress.step, progress.schedule(config)
    if callable(config.lr_schedule):
        return call_lr_schedule(config.lr_schedule, step, config, schedule._asdict())
    warmup_iters, lr_decay_iters, min_lr = schedule
    if step < warmup_iters:
        return config.learning_rate * (step + 1) / (warmup_iters + 1)
    if step >= lr_decay_iters:
        return min_lr
    falls_from: float = warmup_iters
    if config.lr_schedule == "wsd":  # warm-up, stable, decay
        falls_from = max(falls_from, (1 - config.wsd_decay_fraction) * lr_decay_iters)
    if step < falls_from:
        return config.learning_rate
    done = (step - falls_from) / (lr_decay_iters - falls_from)
    left = (1 + math.cos(math.pi * done)) / 2 if config.lr_schedule == "cosine" else 1 - done
    return min_lr + (config.learning_rate - min_lr) * left


def sync_gradients(wrapped: nn.Module, on: bool, reshard: bool = False) -> None:
    """Between the micro-steps of a step, ranks exchange nothing, unless they lack the memory to wait."""
    if isinstance(wrapped, FSDPModule):
        wrapped.set_requires_gradient_sync(on or reshard)
        wrapped.set_requires_all_reduce(on)  # HSDP's sum over replicas can always wait
        wrapped.set_reshard_after_backward(on or reshard)
    elif isinstance(wrapped, DistributedDataParallel):
        wrapped.require_backward_grad_sync = on


def every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


# ---- Validation and checkpoints


def validation_is_due(run: Run) -> bool:
    config, progress = run.config, run.progress
    return not progress.is_validated and (
        progress.step in (0, *config.keep_checkpoint_steps)
        or every(config.eval_interval, progress.step)
        or (config.eval_each_epoch and progress.has_just_ended_an_epoch(config))
        or progress.is_finished(config)
    )


def validate(run: Run) -> None:
    """Score, log and save this step, or leave that to the resumed run if it is cut short.

    By default, only the latest validation's checkpoint and the best one's remain.
    """
    config, world, progress, step = run.config, run.world, run.progress, run.progress.step
    if config.save_last_checkpoint and (world.size > 1 or progress.is_finished(config)):
        save_unvalidated(run)  # ranks cannot save once one of them has failed
    if world.size > 1 and config.checkpoint_format == "sharded":
        run.saver.wait()  # a rank that failed would leave its shards unwritten
    try:
        metrics = progress.metrics | run.validator.score("val", run.wants_to_stop)
        run.callbacks.call("on_validation_end", metrics)
        if progress.would_end_on(config, metrics):
            metrics |= run.validator.last_scores("val")
    except Exception as error:  # a task's check or a callback must not cost the step
        if world.size == 1 and not isinstance(error, Stopped):
            save_unvalidated(run)
        raise
    progress.metrics, val_loss = metrics, metrics["val_loss"]
    run.log.row(metrics)  # before the save, so that a kill loses no row

    if step > 0 or config.max_iters == 0 or 0 in config.keep_checkpoint_steps:
        is_best = progress.record_validation(config) and config.save_best_checkpoint
        keep = config.always_save_checkpoint or step in config.keep_checkpoint_steps
        if not math.isfinite(val_loss):
            warn(f"val_loss is {val_loss} at step {step}, so this step is saved as a recovery checkpoint")
            save_recovery(run, keep)
        elif config.save_last_checkpoint or is_best or keep:
            pointers = [LATEST, BEST] if is_best else [LATEST]
            save(run, f"ckpt_iter_{step}_loss_{val_loss:.4f}.pt", pointers, keep)
    if config.print_samples:
        run.log.samples(step, run.validator.samples())


def save_recovery(run: Run, keep: bool = False) -> None:
    save(run, f"recovery_ckpt_iter_{run.progress.step}.pt", [RECOVERY], keep)


def save_unvalidated(run: Run) -> None:
    """No pointer names it, so the validated checkpoint replaces it."""
    if run.saved_step < run.progress.step:
        save(run, f"recovery_ckpt_iter_{run.progress.step}.pt", [])


def save(run: Run, name: str, pointers: list[str], keep: bool = False) -> None:
    """Write a checkpoint and, once it is on disk, move `pointers` to it and rotate. `keep` spares it for good."""
    config, progress, moves = run.config, run.progress, dict.fromkeys(pointers, name)
    run.saved_step = progress.step
    progress.pointers |= moves
    progress.learning_rates = [float(group["lr"]) for group in parameter_groups(run.optimizers)]
    progress.callback_states = run.callbacks.states()
    header = progress.header(config, run.dataset.tokenizer, name, keep)
    run.log.sync()
    then = partial(rotate, config, progress.run_id, moves, run.kept)
    run.saver.save(config.run_dir / name, header, run.model, state_by_name(run.model, run.optimizers), then)


def rotate(config: Config, run_id: str, moves: dict[str, str], kept: set[str]) -> None:
    """Move pointers, and only then delete what none of them names. A kill at any line loses nothing."""
    folder = config.run_dir
    for pointer, name in moves.items():
        atomic.write_text(folder / pointer, name + "\n")
    needed = {path for pointer in POINTERS if (path := run_folder.read_pointer(folder, pointer))}
    newest = max(map(run_folder.step_in_name, needed), default=-1)
    for path in run_folder.checkpoints_in(folder, but=kept):
        step = run_folder.step_in_name(path)
        if path in needed or step > newest:
            continue
        is_wanted = step in config.keep_checkpoint_steps and path.name.startswith("ckpt")
        if is_wanted or not run_folder.is_disposable(path, run_id):  # another run's, or saved with `keep`
            kept.add(path.name)
        else:
            run_folder.remove_unless_open(path)


# ---- Ranks and sharding


def join_ranks(config: Config) -> World:
    """Under torchrun, join the other processes. Alone, there is no process group at all."""
    device = hardware.claim_device(config.device)
    if not is_one_of_several():
        return World(device)
    backend, timeout = backend_for(config.backend, device), timedelta(seconds=config.rank_timeout)
    gpu = device if device.type == "cuda" else None
    dist.init_process_group(backend, timeout=timeout, device_id=gpu, **rendezvous())
    return World.of_process_group(device, timeout)


def build(
    config: Config,
    world: World,
    dtype: torch.dtype,
    pretrained: dict[str, Tensor] | None = None,
    any_width: bool = False,  # each batch has a width of its own
) -> tuple[LanguageModel, nn.Module]:
    """The model, spread over the ranks, and the module to call for a training step."""
    parallel, shard_size = choose_parallelism(config, world)
    mesh = None
    if parallel in ("fsdp", "hsdp"):
        shape = {"replicate": world.size // shard_size} if parallel == "hsdp" else {}
        shape["shard"] = shard_size
        mesh = init_device_mesh(world.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        limit_waits(mesh.get_all_groups(), config.rank_timeout)
    # Every rank builds the whole model on the host before it keeps its share, so large ones take turns.
    model = world.build_in_turns(
        lambda: place(models.build_model(config, pretrained), world.device, dtype, mesh, any_width),
        host_bytes=hardware.total_memory(torch.device("cpu")),
    )
    if parallel != "ddp":
        return model, model
    torch._dynamo.config.optimize_ddp = False  # it would cut each compiled block into several graphs
    may_skip_layers = not models.is_shipped(config)  # looking for them takes time, and ours skip none
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=may_skip_layers)
    return model, ddp


def place(
    model: LanguageModel, device: torch.device, dtype: torch.dtype, mesh: DeviceMesh | None, any_width: bool
) -> LanguageModel:
    """Freeze and compile the model, and move it to the device or shard it over the mesh."""
    config = model.config
    freeze(model, config.freeze)
    if config.compile or mesh is not None:
        models.warn_of_loose_layers(model)
    if config.compile:
        for block in model.blocks():  # the blocks are alike, so they share one graph
            block.compile(dynamic=any_width)
        if config.cuda_graphs:
            from nanobst.nn import cuda_graphs

            cuda_graphs.compile_encoders(model)
            model.register_forward_pre_hook(lambda *_: cuda_graphs.begin_pass(model))
    if mesh is None:
        return model.to(device)

    policy = partial(MixedPrecisionPolicy, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in model.blocks():
        layers.replace_norms(block)  # torch's norms refuse 16-bit gains beside a float32 input
        fully_shard(
            block, mesh=mesh, mp_policy=policy(dtype), reshard_after_forward=config.reshard is not False
        )
    # The root keeps the embedding and the head, which the backward pass needs first.
    # They stay in float32, so the residual stream does too, as it does without FSDP.
    fully_shard(model, mesh=mesh, mp_policy=policy(None), reshard_after_forward=False)
    register_fsdp_forward_method(model, "measure")
    return model


# ---- The run, from start to end


def main(argv: Sequence[str | Setting]) -> dict[str, float]:
    """Train, and return the metrics of the last step."""
    given = read_overrides(Config, argv, __doc__, ALIASES)
    if given.get("dry_run"):
        from nanobst.training.dry_run import dry_run

        return dry_run(given)
    world = join_ranks(startup.launch_config(given))
    with ExitStack() as cleanup:
        metrics = launch(given, world, cleanup)
    world.leave()
    return metrics


def launch(given: dict[str, Any], world: World, cleanup: ExitStack) -> dict[str, float]:
    """Everything from the user's keys to the last checkpoint. `cleanup` unlocks the run folder."""
    # The config and the data.
    config, dataset, progress, checkpoint, pretrained = startup.start_run(given, world, cleanup)
    is_resumed = checkpoint is not None and config.init_from == "resume"
    if is_resumed and not config.eval_only:
        if world.rank == 0:  # a kill may have come between a save and its rotation
            rotate(config, progress.run_id, run_folder.tidy_after_kill(config.run_dir, checkpoint), set())
        if startup.is_complete(config, dataset, progress, world):
            return progress.metrics

    # The model and the optimizers.
    dtype = hardware.pick_dtype(config.dtype, world.device)
    any_width = dataset.train.has_answers and takes_any_width(config, world.device)
    model, wrapped = build(config, world, dtype, pretrained, any_width)
    model.tokenizer, model.checker = dataset.tokenizer, dataset.checker
    validator = Validator(model, dataset, dtype, world)
    optimizers = []
    if not config.eval_only:
        progress.flop_rates = flops.measure_rates(model, dataset, dtype)
        progress.peak_flops = hardware.peak_flops(world.device, dtype) * world.size
        optimizers = build_optimizers(model, config, progress.learning_rates)
    if checkpoint is not None:
        shapes, source = models.shapes_of(model.state_dict()), str(checkpoint.path or config.init_from)
        models.check_tensors(checkpoint.shapes(), shapes, source, config)
        checkpoint.load_into(model.state_dict(), state_by_name(model, optimizers) if is_resumed else {})
    del checkpoint, pretrained  # an imported model is held in memory
    if config.eval_only:
        return validator.print_scores(progress.step)
    if not is_resumed:
        validator.refuse_endless_answers()
    callbacks = Callbacks(config, model, optimizers, progress.callback_states)

    # Every check has passed, so the old run may go. If this one starts from it, its checkpoints go later.
    starts_in_place = startup.starts_from_own_folder(config)
    if world.rank == 0 and not is_resumed:
        run_folder.clear(config.run_dir, checkpoints=not starts_in_place)
    with (
        user_files.pinned(),  # the user may go on editing them
        stop_requests() as stop,
        closing(Log(config, world, progress)) as log,
        closing(Saver(config.checkpoint_format, world)) as saver,
        callbacks.with_our_own(world),
    ):
        log.begin(given, model, dataset, dtype)
        parts = dataset, model, wrapped, optimizers, progress, validator, log, saver, callbacks
        run = Run(config, world, dtype, *parts, wants_to_stop=stop, saved_step=progress.step)
        if starts_in_place:
            save_recovery(run)
            saver.wait()
            world.from_rank_0(run_folder.remove_checkpoints, config.run_dir, RECOVERY)
        try:
            train(run)
            saver.wait()
            if dataset.test is not None and not config.skip_test:
                progress.metrics |= validator.test_the_best(stop)
                log.row(progress.metrics)
        except Stopped:
            if not progress.is_validated:  # else it is saved, and the model may hold the best weights by now
                save_recovery(run)
            saver.wait()
            say(f"stopped and saved at step {progress.step}; continue with --init_from=resume")
        else:
            callbacks.call("on_train_end", progress.metrics)
            log.finish()
    return progress.metrics


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]), MEMORY_KEYS)
