"""How far a run has come, and where it will end. Each checkpoint holds this beside the weights and optimizers."""

import math
import uuid
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from nanobst.checkpoint.format import make_header
from nanobst.config import CODE_KEYS, LONGEST_WARMUP, Config
from nanobst.errors import UserError, warn
from nanobst.tokenizer.kinds import Tokenizer

MOST_SKIPS_IN_A_ROW = 5
STEPS_TO_DOUBLE_LOSS_SCALE = 2000
HIGHER_IS_BETTER = ("accuracy", "exact_match", "reward")  # anywhere in the name of best_metric
_NO_TALLIES = ("terms", "tokens", "flops", "grad_norm", "lr", "peak_memory")


class Schedule(NamedTuple):
    warmup_iters: int
    lr_decay_iters: int
    min_lr: float


@dataclass
class Progress:
    # What this run is. Only rank 0 writes files, so the other ranks' ids are never used.
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])  # marks our files; wandb's id too
    given: dict[str, Any] = field(default_factory=dict)  # the shape keys as the user first wrote them
    data_fingerprint: str = ""
    base_fingerprint: str = ""  # of the model that init_from named
    seen: dict[str, Any] = field(default_factory=dict)  # what it and its bases were trained on

    # How far it has come, over all ranks and launches.
    step: int = 0  # updates, skipped ones included
    sequences: int = 0  # the place in the data
    flops: float = 0.0
    tokens: int = 0
    seconds: float = 0.0  # in training steps, so without starting, validating and saving
    metrics: dict[str, float] = field(  # of this step
        default_factory=lambda: {"step": 0, "epoch": 0.0, "flops": 0, "tokens": 0, "seconds": 0.0}
    )
    running: dict[str, list[float]] = field(default_factory=dict)  # name -> [sum, count] since the last row

    best_val_loss: float = math.inf  # of best_metric, and negated if that is better when higher
    validations_since_best: int = 0
    pointers: dict[str, str] = field(default_factory=dict)  # pointer file -> the checkpoint it names

    loss_scale: float = 2.0**16  # used with float16 only
    steps_at_this_scale: int = 0
    skips_in_a_row: int = 0
    learning_rates: list[float] = field(default_factory=list)  # a callback may have set them
    callback_states: list[Any] = field(default_factory=list)
    longest_warmup: int = LONGEST_WARMUP  # a run that is extended does not warm up again
    keeps_schedule: bool = False  # as in nanoGPT, a larger max_iters does not move lr_decay_iters

    # Each launch works these out anew.
    last_step: int = 0  # by max_iters and max_epochs
    epoch_size: int = 0  # in sequences; 0 for data that is generated without end
    peak_flops: float = math.inf  # of all ranks together, for MFU
    flop_rates: dict[str, float] = field(default_factory=dict)  # what a token costs, and so on: see flops.py

    # ---- After a step

    def accept_update(self, loss: float, grad_norm: float, scaling: bool) -> bool:
        """Whether this step's update is safe to make. Adjusts the float16 loss scale on the way."""
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self.skips_in_a_row = 0
            self.steps_at_this_scale += scaling
            if self.steps_at_this_scale == STEPS_TO_DOUBLE_LOSS_SCALE:
                self.loss_scale, self.steps_at_this_scale = self.loss_scale * 2, 0
            return True
        if scaling and math.isfinite(loss) and self.loss_scale > 1:  # an overflow is how the scale is found
            self.loss_scale, self.steps_at_this_scale = self.loss_scale / 2, 0
            return False
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"stopped at step {self.step + 1}: the loss or gradient was not finite {self.skips_in_a_row} "
                "steps in a row; lower learning_rate and use --init_from=resume"
            )
        warn(f"step {self.step + 1}: the loss or gradient is not finite, so its update is skipped")
        return False

    def advance(self, totals: dict[str, float], sequences: int, seconds: float, log_interval: int) -> None:
        """Count a step. Losses, speeds and the model's tallies are means since the last multiple of log_interval."""
        steps = 1 if self.seconds else self.step + 1  # nanoGPT saves no totals; its steps were like this one
        self.step += 1
        self.sequences += sequences
        self.flops += steps * totals["flops"]
        self.tokens += steps * round(totals["tokens"])
        self.seconds += steps * seconds

        sums = {
            name: (x, 1.0) for name, x in totals.items() if name.startswith("train_") and math.isfinite(x)
        }
        sums["tokens_per_sec"] = totals["tokens"], seconds
        sums["mfu"] = totals["flops"] / self.peak_flops, seconds
        for name, total in totals.items():
            if not name.startswith(("_", "train_")) and name not in _NO_TALLIES:
                sums[name] = total, sequences
        for name, (total, count) in sums.items():
            old_total, old_count = self.running.get(name, (0.0, 0.0))
            self.running[name] = [old_total + total, old_count + count]

        self.metrics = {
            "step": self.step,
            "epoch": self.sequences / self.epoch_size if self.epoch_size else 0.0,
            "lr": totals["lr"],
            "grad_norm": totals["grad_norm"],
            **{name: total / count for name, (total, count) in self.running.items() if count},
            **self.spent(),
            "peak_memory": totals["peak_memory"],
        }
        if math.isnan(self.flops):  # this model's cannot be counted
            del self.metrics["flops"], self.metrics["mfu"]
        if self.step % log_interval == 0:
            self.running = {}

    def spent(self) -> dict[str, float]:
        return {"flops": self.flops, "tokens": self.tokens, "seconds": self.seconds}

    def has_just_ended_an_epoch(self, config: Config) -> bool:
        return self.epoch_size > 0 and self.sequences % self.epoch_size < config.sequences_per_step

    # ---- After a validation

    @property
    def is_validated(self) -> bool:
        return "val_loss" in self.metrics

    def record_validation(self, config: Config) -> bool:
        """Whether this step's is the best yet."""
        name = config.best_metric
        if name not in self.metrics and (self.step > 0 or not name.startswith("train_")):
            columns = ", ".join(column for column in self.metrics if column.startswith(("val_", "train_")))
            raise UserError(f"best_metric={name} is not a column of this run; use one of {columns}")
        sign = -1 if any(word in name for word in HIGHER_IS_BETTER) else 1
        score = sign * self.metrics.get(name, math.nan)
        is_best = score < self.best_val_loss
        self.best_val_loss = score if is_best else self.best_val_loss
        self.validations_since_best = 0 if is_best else self.validations_since_best + 1
        return is_best

    def would_end_on(self, config: Config, metrics: dict[str, float]) -> bool:
        """Whether a validation with these results is the last. It may be the one that uses up the patience."""
        after = replace(self, metrics=metrics)
        after.record_validation(config)
        return after.is_finished(config)

    def header(self, config: Config, tokenizer: Tokenizer, name: str, keep: bool) -> dict[str, Any]:
        """All of the checkpoint `name` but its tensors."""
        code_keys = [key for key in CODE_KEYS if getattr(config, key)]
        loop = asdict(self) | {"file_name": name, "keep": keep, "code_keys": code_keys}
        return make_header(config, tokenizer, self.step, loop)

    # ---- The end of the run

    def set_length(self, config: Config, epoch_size: int) -> None:
        """At each launch, since a resumed run may be given another end."""
        self.epoch_size, self.last_step = epoch_size, config.max_iters
        if config.max_epochs:
            if not epoch_size:
                raise UserError(f"dataset={config.dataset!r} is generated and has no epochs; use max_iters")
            left = max(config.max_epochs * epoch_size - self.sequences, 0)
            self.last_step = min(self.last_step, self.step + math.ceil(left / config.sequences_per_step))
        self.longest_warmup = min(self.longest_warmup, self.last_step // 10)

    def budget_spent(self, config: Config) -> float:
        """The used share of max_flops, max_tokens or max_seconds, whichever is nearest to its end."""
        budgets = (
            (self.flops, config.max_flops),
            (self.tokens, config.max_tokens),
            (self.seconds, config.max_seconds),
        )
        return max((spent / limit for spent, limit in budgets if limit), default=0.0)

    def is_finished(self, config: Config) -> bool:
        out_of_patience = 0 < config.early_stopping_patience <= self.validations_since_best
        solved = 0 < config.early_stopping_accuracy <= self.metrics.get("val_accuracy", 0)
        return self.step >= self.last_step or self.budget_spent(config) >= 1 or out_of_patience or solved

    def expected_last_step(self, config: Config) -> int:
        """Under a budget, this takes the steps to come to cost what those so far did."""
        if not (spent := self.budget_spent(config)):
            return self.last_step
        return min(self.last_step, max(self.step, math.ceil(self.step / spent - 1e-6)))

    def schedule(self, config: Config, end: int | None = None) -> Schedule:
        """The user's keys, with those that are None fitted to the run. Epochs and budgets always set the end."""
        end = self.expected_last_step(config) if end is None else end
        warmup, decay, floor = config.warmup_iters, config.lr_decay_iters, config.min_lr
        return Schedule(
            min(self.longest_warmup, end // 10) if warmup is None else warmup,
            end if decay is None or config.max_epochs or config.has_budget else decay,
            min(6e-5, config.learning_rate / 10) if floor is None else floor,
        )
