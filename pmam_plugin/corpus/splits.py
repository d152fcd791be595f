"""The one table of the splits: their keys in a data file, their labels, and what they are for."""

from dataclasses import dataclass
from typing import Literal

Labelling = Literal["strong", "weak", "none"]
Role = Literal["training", "validation", "test", "submission"]


@dataclass(frozen=True)
class SplitKind:
    """What a split's name says about it."""

    prefix: str | None
    """Of its keys in the data file. None for a split that is cut from another."""
    labelling: Labelling
    role: Role
    embeddings_name: str
    """What the baseline calls its HDF5 file."""
    is_maestro: bool = False


SPLIT_KINDS = {
    "strong": SplitKind("strong", "strong", "training", "strong_train"),
    "synth": SplitKind("synth", "strong", "training", "synth_train"),
    "weak": SplitKind("weak", "weak", "training", "weak_train"),
    "unlabeled": SplitKind("unlabeled", "none", "training", "unlabeled_train"),
    "maestro": SplitKind("real_maestro_train", "strong", "training", "maestro_real_train", is_maestro=True),
    "synth_val": SplitKind("synth_val", "strong", "validation", "synth_val"),
    "test": SplitKind("test", "strong", "test", "devtest"),
    "maestro_test": SplitKind("real_maestro_val", "strong", "test", "maestro_real_dev", is_maestro=True),
    "eval": SplitKind("eval", "none", "submission", "eval"),
    "maestro_val": SplitKind(None, "strong", "validation", "maestro_real_train", is_maestro=True),
}
LEAST_HELD_OUT_FIRST: tuple[Role, ...] = ("training", "validation", "test")
FURTHER_TEST = "test_"  # `test_public_folder` and `test_public_tsv` name the split `test_public`


def kind_of(split: str) -> SplitKind:
    """The kind of a split in the table, or of a further test set."""
    if split.startswith(FURTHER_TEST):
        return SplitKind(split, "strong", "test", split)
    return SPLIT_KINDS[split]


def _with_role(role: Role) -> tuple[str, ...]:
    return tuple(name for name, kind in SPLIT_KINDS.items() if kind.role == role)


TRAINING_SPLITS = _with_role("training")
VALIDATION_SPLITS = _with_role("validation")
TEST_SPLITS = _with_role("test")
