"""All that the training loop remembers besides weights and optimizers. It is saved in each checkpoint."""

import math
import uuid
from dataclasses import asdict, dataclass, field
from typing import Any

from torch.optim import Optimizer

from nanobst.checkpoint.format import make_header
from nanobst.config import CODE_KEYS, Config
from nanobst.errors import UserError, warn
from nanobst.tokenizer.kinds import Tokenizer
from nanobst.training.hooks import callback_states
from nanobst.training.optimizers import parameter_groups

MOST_SKIPS_IN_A_ROW = 5
FIRST_LOSS_SCALE = 2.0**16
STEPS_TO_DOUBLE_LOSS_SCALE = 2000


@dataclass
class Progress:
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])  # marks our files; wandb's id too
    step: int = 0  # updates so far, skipped ones included
    sequences: int = 0  # the data position: sequences so far, over all ranks
    data_fingerprint: str = ""
    seen: dict[str, Any] = field(default_factory=dict)  # what it and its bases were trained on: see unseen.py
    given: dict[str, Any] = field(default_factory=dict)  # the shape keys as the user first wrote them

    best_val_loss: float = math.inf
    validations_since_best: int = 0
    pointers: dict[str, str] = field(default_factory=dict)  # pointer file -> the checkpoint it names

    loss_scale: float = FIRST_LOSS_SCALE  # used with float16 only
    steps_at_this_scale: int = 0
    skips_in_a_row: int = 0
    learning_rates: list[float] = field(default_factory=list)  # a callback may have set them
    callback_states: list[Any] = field(default_factory=list)

    # Those of this step.
    metrics: dict[str, float] = field(
        default_factory=lambda: {"step": 0, "epoch": 0.0, "flops": 0, "tokens": 0, "seconds": 0.0}
    )
    running: dict[str, list[float]] = field(default_factory=dict)  # name -> [sum, count] since the last row

    flops: float = 0.0  # of training so far, over all ranks and launches
    tokens: int = 0
    seconds: float = 0.0  # in training steps, so without starting, validating and saving
    fitted: list[str] = field(default_factory=list)  # the schedule's keys that the user left to us
    flop_rates: dict[str, float] = field(default_factory=dict)  # what a token costs, and so on: see flops.py
    keeps_schedule: bool = False  # as in nanoGPT, a larger max_iters does not move lr_decay_iters
    base_fingerprint: str = ""  # of the model that init_from named

    def advance(self, sequences: int, tokens: float, flops: float, seconds: float) -> None:
        # A checkpoint without totals: its steps were like this one.
        steps = 1 if self.seconds else self.step + 1
        self.step, self.sequences = self.step + 1, self.sequences + sequences
        self.flops += steps * flops
        self.tokens += steps * round(tokens)
        self.seconds += steps * seconds

    def spent(self) -> dict[str, float]:
        return {"flops": self.flops, "tokens": self.tokens, "seconds": self.seconds}

    def add_losses(self, losses: dict[str, float]) -> None:
        """A step's loss and its named terms, for the next means."""
        sums = {f"train_{name}": (value, 1.0) for name, value in losses.items() if math.isfinite(value)}
        self.update_means(sums, restart=False)

    def header(
        self, config: Config, tokenizer: Tokenizer, optimizers: list[Optimizer], name: str, keep: bool
    ) -> dict[str, Any]:
        """All of the checkpoint `name` but its tensors. With `keep`, rotation never deletes it."""
        self.learning_rates = [float(group["lr"]) for group in parameter_groups(optimizers)]
        self.callback_states = callback_states(config.callbacks)
        code_keys = [key for key in CODE_KEYS if getattr(config, key)]
        code_keys += ["lr_schedule"] if callable(config.lr_schedule) else []
        loop = asdict(self) | {"file_name": name, "keep": keep, "code_keys": code_keys}
        return make_header(config, tokenizer, self.step, loop)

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

    def update_means(self, sums: dict[str, tuple[float, float]], restart: bool) -> dict[str, float]:
        """Add a step's (sum, count) pairs and return the means since the last restart."""
        for name, (total, count) in sums.items():
            old_total, old_count = self.running.get(name, (0.0, 0.0))
            self.running[name] = [old_total + total, old_count + count]
        means = {name: total / count for name, (total, count) in self.running.items() if count}
        if restart:
            self.running = {}
        return means

    def record_validation(self, val_loss: float) -> bool:
        """Whether this is the best validation yet."""
        is_best = val_loss < self.best_val_loss
        self.best_val_loss = val_loss if is_best else self.best_val_loss
        self.validations_since_best = 0 if is_best else self.validations_since_best + 1
        return is_best
