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

import gc
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nanobst import atomic, hardware, models
from nanobst.batch import Batch, Inputs, named_losses
from nanobst.checkpoint import run_folder
from nanobst.checkpoint.run_folder import BEST, LATEST, POINTERS, RECOVERY
from nanobst.checkpoint.saving import Saver
from nanobst.data.datasets import Dataset
from nanobst.data.feed import training_steps
from nanobst.errors import run_script, say, warn
from nanobst.evaluation.scoring import Stopped
from nanobst.language_model import LanguageModel
from nanobst.nn import cuda_graphs, layers
from nanobst.overrides import Setting, read_overrides
from nanobst.randomness import reseed
from nanobst.training import flops, hooks, recording, schedule, signals, startup, validation
from nanobst.training.log import Log
from nanobst.training.optimizers import build_optimizers, freeze, parameter_groups, state_by_name
from nanobst.training.profiling import profiled
from nanobst.training.progress import Progress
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
    world: World
    dtype: torch.dtype
    dataset: Dataset
    model: LanguageModel
    wrapped: nn.Module  # what a training step calls: the model itself, or DDP around it
    optimizers: list[Optimizer]
    progress: Progress
    log: Log
    saver: Saver
    peak_flops: float  # of all ranks together, for MFU
    batch: Batch | None = None  # of this rank's latest forward pass, for callbacks
    kept: set[str] = field(default_factory=set)  # checkpoints that rotation need not look at again
    after_step: Callable[[], None] = lambda: None  # moves the profiler on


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
    """Everything from the user's keys to the last checkpoint. `cleanup` closes what this opens."""
    config, dataset, checkpoint, progress = startup.start_run(given, world, cleanup)
    folder, resuming = config.run_dir, checkpoint is not None and config.init_from == "resume"
    kept: set[str] = set()
    if resuming and not config.eval_only:  # a kill may have come between a save and its rotation
        moves = world.from_rank_0(lambda: run_folder.tidy_after_kill(folder, checkpoint))
        world.from_rank_0(lambda: rotate(config, progress.run_id, moves, kept))
        if is_finished(config, dataset, progress) and not startup.has_work_left(config, dataset, progress):
            world.from_rank_0(lambda: run_folder.mark_finished(folder))
            say(f"this run finished at step {progress.step}; raise the limit that ended it to extend it")
            return progress.metrics

    dtype = hardware.pick_dtype(config.dtype, world.device)
    model, wrapped = build(config, world, dtype)
    if not config.eval_only:
        progress.flop_rates = flops.measure_rates(model, dataset, dtype)
    optimizers = [] if config.eval_only else build_optimizers(model, config)
    if checkpoint is not None:
        checkpoint.load_into(model.state_dict(), state_by_name(model, optimizers) if resuming else {})
    checkpoint = None  # an imported model is held in memory
    if config.eval_only:
        return validation.score_only(model, dataset, dtype, world, progress.step)
    if not resuming:
        validation.refuse_endless_answers(model, dataset)
    for group, rate in zip(parameter_groups(optimizers), progress.learning_rates, strict=False):
        group["lr"] = rate

    # Every check has passed, so the old run may go. If this one starts from it, its checkpoints go later.
    starts_in_place = world.from_rank_0(lambda: startup.starts_from_own_folder(config))
    if not resuming:
        world.from_rank_0(lambda: run_folder.clear(folder, checkpoints=not starts_in_place))
    wants_to_stop = cleanup.enter_context(signals.stop_requests())
    steps = range(progress.step, schedule.expected_last_step(config, dataset, progress))
    log = cleanup.enter_context(closing(Log(config, world, dtype, progress.run_id, steps, progress.metrics)))
    world.from_rank_0(lambda: recording.write(given, config, dataset, progress, world))
    log.introduce(model, dataset)
    saver = cleanup.enter_context(closing(Saver(config.checkpoint_format, world)))
    peak = hardware.peak_flops(world.device, dtype) * world.size
    run = Run(
        config,
        world,
        dtype,
        dataset,
        model,
        wrapped,
        optimizers,
        progress,
        log,
        saver,
        peak,
        kept=kept,
    )
    if starts_in_place:
        save_recovery(run)
        saver.wait()
        world.from_rank_0(lambda: run_folder.remove_checkpoints(folder, but=RECOVERY))
    run.after_step = cleanup.enter_context(profiled(config, world))
    if config.garbage_collect > 0:  # all ranks then pause at the same step, not each at its own
        gc.disable()
        cleanup.callback(gc.enable)

    if train(run, wants_to_stop) and test(run, wants_to_stop):
        schedule.warn_of_unspent_budget(config, dataset, progress)
        notify(run, "on_train_end")
        log.final_checkpoint(progress.metrics)
        world.from_rank_0(lambda: run_folder.mark_finished(folder))
    else:
        say(f"stopped and saved at step {progress.step}; continue with --init_from=resume")
    return progress.metrics


# ---- The loop


def train(run: Run, wants_to_stop: Callable[[], bool]) -> bool:
    """Train until the end (True) or a signal (False)."""
    config, world, progress = run.config, run.world, run.progress
    steps = training_steps(run.model, run.dataset.train, progress.sequences, world)

    stopping = close_step(run, wants_to_stop)  # step 0, or what a kill left undone of a resumed one
    while not stopping and not is_finished(config, run.dataset, progress):
        started = hardware.training_clock()
        reseed(world.device, config.seed, progress.step, world.rank)
        sequences, batches = next(steps)  # this rank's share of them, each with the model's plan for it
        run.batch = batches[-1][0]

        totals = train_step(run, [inputs for _, inputs in batches], wants_to_stop)
        record_step(run, totals, sequences, hardware.training_clock() - started)
        notify(run, "on_train_batch_end")  # callbacks still see the gradients
        run.model.zero_grad()
        run.after_step()
        run.log.advance(progress.metrics, schedule.expected_last_step(config, run.dataset, progress))
        if every(config.garbage_collect, progress.step):
            gc.collect()

        run.saver.check()
        stopping, is_last = totals["stop"] > 0, is_finished(config, run.dataset, progress)
        if stopping or totals["_save"] or every(config.save_recovery_checkpoint, progress.step):
            save_recovery(run)
        elif config.save_last_checkpoint and (is_last or (world.size > 1 and validation_is_due(run))):
            save_unvalidated(run)  # ranks cannot save once one of them has failed
        stopping = close_step(run, wants_to_stop, stopping)
    run.saver.wait()
    return not stopping


def is_finished(config: Config, dataset: Dataset, progress: Progress) -> bool:
    out_of_steps = progress.step >= schedule.last_step(config, dataset, progress)  # max_iters or max_epochs
    out_of_budget = schedule.budget_spent(config, progress) >= 1  # max_flops, max_tokens or max_seconds
    out_of_patience = 0 < config.early_stopping_patience <= progress.validations_since_best
    solved = 0 < config.early_stopping_accuracy <= progress.metrics.get("val_accuracy", 0)
    return out_of_steps or out_of_budget or out_of_patience or solved


def close_step(run: Run, wants_to_stop: Callable[[], bool], stopping: bool = False) -> bool:
    """Validate, log and save, as far as each is due. Returns whether a signal ends the run here."""
    config, progress = run.config, run.progress
    if validation_is_due(run) and not stopping:
        try:
            validate(run, wants_to_stop)
        except Stopped:  # resuming validates this step again
            stopping = True
            save_recovery(run)
        else:
            run.log.row(progress.metrics)
            if progress.step > 0 or config.max_iters == 0 or 0 in config.keep_checkpoint_steps:
                save_validated(run)
            if config.print_samples:
                print_samples(run)
            return False
    if every(config.log_interval, progress.step):
        run.log.row(progress.metrics)
    return stopping


def every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


def notify(run: Run, event: str) -> None:
    if run.config.callbacks:
        shown = {
            "step": run.progress.step,
            "batch": run.batch,
            "model": run.model,
            "optimizers": run.optimizers,
        }
        hooks.notify(run.config.callbacks, event, run.progress.metrics, **shown)


# ---- One step


def train_step(run: Run, passes: list[Inputs], wants_to_stop: Callable[[], bool]) -> dict[str, float]:
    """One update from this rank's batches. Returns totals over all ranks: loss, grad_norm, stop, tokens and so on."""
    config, world, model, progress = run.config, run.world, run.model, run.progress
    if config.decay_lr:
        lr = learning_rate_at(progress.step, schedule.sized_by_budget(config, run.dataset, progress))
        for group in parameter_groups(run.optimizers):
            group["lr"] = lr * group.get("rate_factor", 1)  # Muon's may differ from AdamW's

    # The loss is a mean over the whole step, so every rank first needs the whole step's count of terms.
    own_counts: Counter[str] = Counter()
    for inputs in passes:
        own_counts.update(flops.sizes(model, inputs, progress.flop_rates))
    counts = world.sum_counts(own_counts)
    terms = counts["terms"].clamp(min=1)
    # In float16, a scaled loss keeps small gradients from vanishing.
    loss_scale = progress.loss_scale if run.dtype == torch.float16 else 1.0
    scale = loss_scale * world.size / terms.float()  # DDP and FSDP divide the gradients by world.size

    # Forward and backward, accumulating the gradients.
    losses: dict[str, Tensor] = {}
    for micro_step, inputs in enumerate(passes):
        sync_gradients(run.wrapped, on=micro_step == len(passes) - 1, reshard=bool(config.reshard))
        if config.cuda_graphs:
            cuda_graphs.begin_pass(model)
        inputs = inputs.to(world.device)
        inputs.ratios = {
            name: (terms / counts[f"_terms of {name}"].clamp(min=1)).float() for name in inputs.counts
        }
        with hardware.autocast(world.device, run.dtype):
            output = named_losses(run.wrapped(inputs, scale))
        output["loss"].backward()
        for name, loss in output.items():
            losses[name] = losses.get(name, 0) + loss.detach().float() / (loss_scale * world.size)

    # Unscale and clip.
    if loss_scale != 1:
        torch._foreach_div_([p.grad for p in model.parameters() if p.grad is not None], loss_scale)
    limit = config.grad_clip or math.inf
    grad_norm = whole(nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=world.device.type != "mps"))

    # The step's only wait for the device. All ranks read the same numbers, so they decide alike.
    save_is_due = 0 < config.save_recovery_minutes <= run.saver.minutes_since_save
    counts |= world.sum_counts({"stop": wants_to_stop(), "_save": save_is_due})
    means, totals = hardware.read(world.sum_each(losses), counts | {"grad_norm": grad_norm})
    progress.add_losses(means)

    # Update, unless the loss or a gradient is not finite.
    if progress.accept_update(means["loss"], totals["grad_norm"], scaling=run.dtype == torch.float16):
        for optimizer in run.optimizers:
            optimizer.step()
        model.after_step()
    return totals | {"loss": means["loss"], "flops": flops.of_step(totals, progress.flop_rates)}


def learning_rate_at(step: int, config: Config) -> float:
    """The rate of the update that follows `step`: a linear warm-up, a fall to min_lr, then that floor."""
    if callable(config.lr_schedule):
        return schedule.call_users_schedule(config.lr_schedule, step, config)
    if step < config.warmup_iters:
        return config.learning_rate * (step + 1) / (config.warmup_iters + 1)
    if step >= config.lr_decay_iters:
        return config.min_lr
    falls_from: float = config.warmup_iters
    if config.lr_schedule == "wsd":  # warm-up, stable, decay
        falls_from = max(falls_from, (1 - config.wsd_decay_fraction) * config.lr_decay_iters)
    if step < falls_from:
        return config.learning_rate
    done = (step - falls_from) / (config.lr_decay_iters - falls_from)
    left = (1 + math.cos(math.pi * done)) / 2 if config.lr_schedule == "cosine" else 1 - done
    return config.min_lr + (config.learning_rate - config.min_lr) * left


def sync_gradients(wrapped: nn.Module, on: bool, reshard: bool = False) -> None:
    """Between the micro-steps of a step, ranks exchange nothing, unless they lack the memory to wait."""
    if isinstance(wrapped, FSDPModule):
        wrapped.set_requires_gradient_sync(on or reshard)
        wrapped.set_requires_all_reduce(on)  # HSDP's sum over replicas can always wait
        wrapped.set_reshard_after_backward(on or reshard)
    elif isinstance(wrapped, DistributedDataParallel):
        wrapped.require_backward_grad_sync = on


def record_step(run: Run, totals: dict[str, float], sequences: int, seconds: float) -> None:
    """Advance the counters. Losses and speeds are means since the last multiple of log_interval."""
    progress, split = run.progress, run.dataset.train
    if run.config.max_seconds:  # ranks must agree on when the time is up
        seconds = run.world.from_rank_0(lambda: seconds)
    progress.advance(sequences, totals["tokens"], totals["flops"], seconds)
    sums = {"tokens_per_sec": (totals["tokens"], seconds), "mfu": (totals["flops"] / run.peak_flops, seconds)}
    sums |= {name: (total, sequences) for name, total in totals.items() if flops.is_tally(name)}
    metrics = {
        "step": progress.step,
        "epoch": 0.0 if split.endless else progress.sequences / split.size,
        "lr": float(run.optimizers[0].param_groups[0]["lr"]),
        "grad_norm": totals["grad_norm"],
        **progress.update_means(sums, restart=every(run.config.log_interval, progress.step)),
        **progress.spent(),
        "peak_memory": hardware.peak_memory(run.world.device),
    }
    is_counted = not math.isnan(progress.flops)
    progress.metrics = {name: x for name, x in metrics.items() if is_counted or name not in ("flops", "mfu")}


# ---- Ranks and sharding


def join_ranks(config: Config) -> World:
    """Under torchrun, join the other processes. Alone, there is no process group at all."""
    device = hardware.claim_device(config.device)
    if not is_one_of_several():
        return World(device)
    timeout, gpu = timedelta(seconds=config.rank_timeout), device if device.type == "cuda" else None
    dist.init_process_group(
        backend_for(config.backend, device), timeout=timeout, device_id=gpu, **rendezvous()
    )
    return World.of_process_group(device, timeout)


def build(config: Config, world: World, dtype: torch.dtype) -> tuple[LanguageModel, nn.Module]:
    """The model, spread over the ranks and initialised, and the module to call for a training step."""
    parallel, shard_size = choose_parallelism(config, world)
    model = models.build_model(config)
    freeze(model, config.freeze)
    if config.compile or parallel in ("fsdp", "hsdp"):
        models.warn_of_loose_layers(model)
    if config.compile:
        for block in model.blocks():  # the blocks are alike, so they share one graph
            block.compile(dynamic=False)
        if config.cuda_graphs:
            cuda_graphs.compile_encoders(model)

    if parallel in ("fsdp", "hsdp"):
        shape = {"replicate": world.size // shard_size} if parallel == "hsdp" else {}
        shape["shard"] = shard_size
        mesh = init_device_mesh(world.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        limit_waits(mesh.get_all_groups(), config.rank_timeout)
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in model.blocks():
            layers.replace_norms(block)  # torch's norms refuse 16-bit gains beside a float32 input
            fully_shard(
                block, mesh=mesh, mp_policy=precision, reshard_after_forward=config.reshard is not False
            )
        # The root keeps the embedding and the head, which the backward pass needs first.
        # They stay in float32, so the residual stream does too, as it does without FSDP.
        root_precision = replace(precision, param_dtype=None)
        fully_shard(model, mesh=mesh, mp_policy=root_precision, reshard_after_forward=False)
        register_fsdp_forward_method(model, "measure")
    else:
        model.to(world.device)

    if parallel != "ddp":
        return model, model
    torch._dynamo.config.optimize_ddp = False  # it would cut each compiled block into several graphs
    may_skip_layers = not models.is_shipped(config)  # looking for them takes time, and ours skip none
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=may_skip_layers)
    return model, ddp


# ---- Validation


def validation_is_due(run: Run) -> bool:
    config, progress, split = run.config, run.progress, run.dataset.train
    epoch_ended = not split.endless and progress.sequences % split.size < config.sequences_per_step
    return "val_loss" not in progress.metrics and (
        progress.step == 0
        or progress.step in config.keep_checkpoint_steps
        or every(config.eval_interval, progress.step)
        or (config.eval_each_epoch and epoch_ended)
        or is_finished(config, run.dataset, progress)
    )


def validate(run: Run, wants_to_stop: Callable[[], bool]) -> None:
    """If a check or a callback raises, the step is on disk, and resuming validates it again."""
    progress, unvalidated = run.progress, dict(run.progress.metrics)
    if run.world.size > 1 and run.config.checkpoint_format == "sharded":
        run.saver.wait()  # a rank that failed would leave its shards unwritten
    try:
        progress.metrics |= validation.validate(run.model, run.dataset, run.dtype, run.world, wants_to_stop)
        if is_last_validation(run):
            progress.metrics |= validation.answer_costs(run.model, run.dataset, "val")
        notify(run, "on_validation_end")
    except Exception as error:
        if run.world.size == 1 and progress.step > 0 and not isinstance(error, Stopped):
            progress.metrics = unvalidated
            save_unvalidated(run)
        raise


def is_last_validation(run: Run) -> bool:
    after = replace(run.progress)  # this validation may be the one that uses up the patience
    after.record_validation(after.metrics["val_loss"])
    return is_finished(run.config, run.dataset, after)


def print_samples(run: Run) -> None:
    run.log.samples(run.progress.step, validation.samples(run.model, run.dataset, run.world))


def test(run: Run, wants_to_stop: Callable[[], bool]) -> bool:
    """Score the test split, if there is one. False if a signal cut that short."""
    if run.dataset.test is not None:
        try:
            run.progress.metrics |= validation.score_test_with_best(
                run.model, run.dataset, run.dtype, run.world, wants_to_stop
            )
        except Stopped:
            return False
        run.log.row(run.progress.metrics)
    return True


# ---- Checkpoints


def save_validated(run: Run) -> None:
    config, step, val_loss = run.config, run.progress.step, run.progress.metrics["val_loss"]
    is_best = run.progress.record_validation(val_loss) and config.save_best_checkpoint
    keep = config.always_save_checkpoint or step in config.keep_checkpoint_steps
    if not math.isfinite(val_loss):
        warn(f"val_loss is {val_loss} at step {step}, so this step is saved as a recovery checkpoint")
        save_recovery(run, keep)
    elif config.save_last_checkpoint or is_best or keep:
        save(run, f"ckpt_iter_{step}_loss_{val_loss:.4f}.pt", [LATEST, BEST] if is_best else [LATEST], keep)


def save_recovery(run: Run, keep: bool = False) -> None:
    save(run, f"recovery_ckpt_iter_{run.progress.step}.pt", [RECOVERY], keep)


def save_unvalidated(run: Run) -> None:
    """No pointer names it, so the validated one replaces it."""
    save(run, f"recovery_ckpt_iter_{run.progress.step}.pt", [])


def save(run: Run, name: str, pointers: list[str], keep: bool = False) -> None:
    """Write a checkpoint and, once it is on disk, move `pointers` to it and rotate."""
    moves = dict.fromkeys(pointers, name)
    run.progress.pointers |= moves
    header = run.progress.header(run.config, run.dataset.tokenizer, run.optimizers, name, keep)
    run.log.sync()
    then = partial(rotate, run.config, run.progress.run_id, moves, run.kept)
    run.saver.save(
        run.config.run_dir / name, header, run.model, state_by_name(run.model, run.optimizers), then
    )


def rotate(config: Config, run_id: str, moves: dict[str, str], kept: set[str] | None = None) -> None:
    """Move pointers, and only then delete what none of them names. A kill at any line loses nothing."""
    folder, kept = config.run_dir, set() if kept is None else kept
    for pointer, name in moves.items():
        atomic.write_text(folder / pointer, name + "\n")
    needed = {path for pointer in POINTERS if (path := run_folder.read_pointer(folder, pointer))}
    newest = max(map(run_folder.step_in_name, needed), default=-1)
    for path in run_folder.checkpoints_in(folder, but=kept):
        step = run_folder.step_in_name(path)
        if path in needed or step > newest:
            continue
        is_wanted = step in config.keep_checkpoint_steps and path.name.startswith("ckpt")
        if is_wanted or not run_folder.is_disposable(path, run_id):
            kept.add(path.name)
        else:
            run_folder.remove_unless_open(path)


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]), MEMORY_KEYS)
