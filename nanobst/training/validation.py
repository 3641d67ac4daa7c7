"""Scoring and sampling from inside a run: at each validation, on the test split, and for --eval_only."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nanobst.checkpoint import run_folder
from nanobst.checkpoint.format import read_checkpoint
from nanobst.checkpoint.saving import gather
from nanobst.data.datasets import Dataset
from nanobst.errors import UserError, say
from nanobst.evaluation.referee import last_scores, score_rows, spread_rows
from nanobst.models import model_from_weights
from nanobst.world import World

ShouldStop = Callable[[], bool] | None  # asked between batches; if it says yes on any rank, all raise Stopped


@dataclass
class Validator:
    """All ranks call its methods together."""

    model: Any
    dataset: Dataset
    dtype: torch.dtype
    world: World

    def rows(self, name: str) -> np.ndarray:
        """Those that are scored: eval_iters batches for "val", and the whole split for "test"."""
        split, config = getattr(self.dataset, name), self.model.config
        return spread_rows(split, config.eval_iters * config.batch_size if name == "val" else 0)

    def score(self, name: str, should_stop: ShouldStop = None) -> dict[str, float]:
        """NAME_loss and so on."""
        split, rows, tokenizer = getattr(self.dataset, name), self.rows(name), self.dataset.tokenizer
        found = score_rows(self.model, split, rows, tokenizer, self.dtype, self.world, name, should_stop)
        return {f"{name}_{score}": value for score, value in found.metrics.items()}

    def last_scores(self, name: str) -> dict[str, float]:
        """NAME_flops_per_answer, NAME_belief_r2 and so on, as far as that split has them."""
        found = last_scores(self.model, getattr(self.dataset, name), self.rows(name), self.dataset.tokenizer)
        return {f"{name}_{score}": value for score, value in found.items()}

    def test_the_best(self, should_stop: ShouldStop) -> dict[str, float]:
        """Leaves the model with the best checkpoint's weights, or the last ones if there is no best."""
        folder = self.model.config.run_dir
        if best := self.world.from_rank_0(run_folder.read_pointer, folder, run_folder.BEST):
            read_checkpoint(best, verify=self.world.rank == 0).load_into(self.model.state_dict(), {})
        return self.score("test", should_stop) | self.last_scores("test")

    def print_scores(self, step: int) -> dict[str, float]:
        """Score each held-out split with the weights as they are, and print one JSON object."""
        metrics: dict[str, float] = {"step": step}
        for name, split in ("val", self.dataset.val), ("test", self.dataset.test):
            if split is not None:
                rows = len(self.rows(name))
                hint = "; --eval_iters=0 scores them all" if rows < split.size else ""
                say(f"scoring {rows:,} of the {split.size:,} {name} rows{hint}")
                metrics |= self.score(name) | self.last_scores(name) | {f"{name}_rows": rows}
        if self.world.rank == 0:  # JSON has no NaN
            report = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
            bounds = [name for name in self.model.bounded_metrics("val", "test") if name in metrics]
            print(json.dumps(report | ({"bounds": bounds} if bounds else {})))
        return metrics

    def samples(self) -> list[str]:
        """Generate from a plain copy of the model on rank 0, so that no other rank has to keep pace."""
        from nanobst.training.previews import preview_split  # only this needs the sampler

        config, weights = self.model.config, gather(self.model.state_dict(keep_vars=True), self.world)
        if self.world.rank > 0:
            return []
        plain = model_from_weights(config, weights).to(self.world.device)
        return preview_split(
            plain, self.dataset.tokenizer, self.dataset.val, config.sampling_mode, config.seed
        )

    def refuse_endless_answers(self) -> None:
        """Every one of them would count as wrong."""
        config = self.model.config
        knows_the_length = config.answer_length or self.dataset.tokenizer.rows_fill_context
        if self.dataset.val.has_prompts and not (self.model.learns_to_stop() or knows_the_length):
            raise UserError(
                f"with bst_pair_minimum_gap={config.bst_pair_minimum_gap} the model never learns to end an answer; "
                "set it to 1, or give answer_length if all answers have as many tokens"
            )
