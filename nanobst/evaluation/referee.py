"""The scores that compare models are not left to a model's own `measure`."""

from typing import Any

from torch import Tensor

from nanobst.batch import Batch, Inputs, token_sums
from nanobst.language_model import LanguageModel
from nanobst.models import is_ours
from nanobst.nn.chunked import score_predictions
from nanobst.user_files import shipped_models

SELF_REPORTED = (
    "self_reported"  # a metric that is 1 if the model's loss could not be checked, and absent otherwise
)


def measured(
    model: Any, batch: Batch, inputs: Inputs, is_decodable: bool
) -> tuple[dict[str, Tensor], Tensor]:
    """The (sum, count) of each metric on one batch, and the ids whose next-token loss is among them."""
    device = next(model.parameters()).device
    sums = dict(model.measure(inputs.to(device)))
    ids = inputs.tokens[:, 1:][inputs.scored] if inputs.stands_for is None else inputs.stands_for
    if not is_decodable and "accuracy" in sums:  # it may have read the answers
        sums["exact_match"] = sums.pop("accuracy")
    if not is_decodable or all(is_ours(getattr(model, name)) for name in ("measure", "plan", "scored")):
        return sums, ids

    if "accuracy" in sums and batch.graded is None:
        sums["own_accuracy"] = sums.pop("accuracy")
    scored, first = LanguageModel.scored(model, batch), model.config.context_length
    plain = Inputs(batch.tokens, scored, batch.graded, count=0, masked=()).to(device)
    x, targets = (
        t[:, first:].flatten(0, 1) for t in (model.encode(plain.tokens[:, :-1]), plain.tokens[:, 1:])
    )
    losses, right = score_predictions(model.predict, x, targets, model.config.vocab_size)
    return sums | token_sums("loss_next_token", plain, losses, right), batch.tokens[:, 1:][scored]


def is_trusted(model: Any, is_decodable: bool) -> bool:
    """Only a model can state its bound, and only those of the shipped ones are tested against exact losses."""
    return is_decodable or (bool(model.bounds) and model.config.model_name in shipped_models())
