"""What TRL's `SFTTrainer` needs in order to take a loader's batches in place of those that it would make itself."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from streamload import FieldError

_LABELS = "make `labels` in a map, with -100 for the tokens that are not to be learnt"
_REMEDIES = {
    "packing": "give the loader a PackSampler",
    "eval_packing": "give the loader a PackSampler",
    "padding_free": "give the loader a PackSampler",
    "assistant_only_loss": _LABELS,
    "completion_only_loss": _LABELS,
    "formatting_func": "format and tokenise in a map",
    "dataset_text_field": "tokenise in a map",
    "max_length": "give the loader Pad(max_length=) or PackSampler(too_long=)",
    "truncation_mode": "cut the samples in a map",
    "pad_to_multiple_of": "give the loader Pad(multiple=)",
    "shuffle_dataset": "give the loader shuffle=True",
    "data_collator": "give the loader collate=",
}


def refuse_unused_options(config: Any, options: Mapping[str, Any]) -> None:
    """Raises for each option of the trainer or its `SFTConfig` that acts only on the data that TRL prepares."""
    for name, remedy in _REMEDIES.items():
        value = options.get(name, getattr(config, name, None))
        if name == "pad_to_multiple_of" and value == 128:  # On some devices, TRL writes this over its default.
            continue
        if value is True or (value and value != getattr(type(config), name, None)):
            raise ValueError(f"{name} would have no effect on a Loader's batches; leave it out, and {remedy}")


@cache
def stand_in() -> Any:
    """A data set for the trainer's constructor, which insists on one of the `datasets` library and reads from it."""
    import datasets  # TRL depends on it, and other trainers do not.

    return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})


def completed(batch: Mapping[str, Any], *, idle: bool) -> dict[str, Any]:
    """The batch as the trainer's `compute_loss` needs it.

    Args:
        idle: It only keeps this rank in step, so it must add no tokens to the accuracy and the entropy of all ranks.
    """
    if "labels" not in batch:
        raise FieldError(f"SFTTrainer needs labels, and the batch has only {', '.join(batch)}; {_LABELS}")
    batch = dict(batch)
    if "attention_mask" not in batch and "position_ids" not in batch:  # It counts tokens by one of them.
        batch["attention_mask"] = torch.ones_like(batch["labels"])
    if idle:
        batch |= {name: torch.full_like(batch[name], -100) for name in ("labels", "shift_labels") if name in batch}
    return batch
