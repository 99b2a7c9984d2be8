"""An in-memory labeled dataset, with sampling and splitting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from common.class_labels import BENIGN

_ROUNDED_BITS = 10  # of a float32's 23, which leaves about four significant digits


@dataclass(frozen=True, eq=False)
class Dataset:
    """A model's input `values`, and these `metadata` columns for each row:

    label       the class
    raw_label   the label as its dataset spells it
    dialect     the dialect of the row before any conversion
    source      the table, or the capture's source
    stratum     the capture, or the table's rows with this raw label
    group       rows that a split never separates: those of a capture, or a table's rows with equal inputs
    """

    dialect: str
    columns: tuple[str, ...]
    values: NDArray[np.float32]
    metadata: pl.DataFrame

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def concatenate(cls, datasets: Sequence[Self]) -> Self:
        values = np.concatenate([dataset.values for dataset in datasets])
        return replace(
            datasets[0], values=values, metadata=pl.concat([dataset.metadata for dataset in datasets], rechunk=True)
        )

    def filter_rows(self, condition: pl.Expr | NDArray[np.bool_]) -> Self:
        """Return the rows that match a mask or a `metadata` expression, such as `pl.col("source") != "lab"`."""
        mask = self.metadata.select(condition).to_series().to_numpy() if isinstance(condition, pl.Expr) else condition
        return replace(self, values=self.values[mask], metadata=self.metadata.filter(mask))

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted(self.metadata["label"].unique(), key=lambda name: (name != BENIGN, name)))

    def encode_labels(self, classes: Sequence[str]) -> NDArray[np.int64]:
        """Return each row's index into `classes`, or -1 if its label is not among them."""
        indices = self.metadata["label"].replace_strict(classes, range(len(classes)), default=-1, return_dtype=pl.Int64)
        return indices.to_numpy(writable=True)

    def sample_per_group(self, max_rows: int | pl.Expr, group_columns: Sequence[str], seed: int) -> Self:
        """Randomly undersample to at most `max_rows` rows for each value of `group_columns`."""
        return self.filter_rows(pl.int_range(pl.len()).shuffle(seed).over(group_columns) < max_rows)

    def split_holdout(self, holdout_fraction: float, seed: int) -> tuple[Self, Self]:
        """Return a training set, and a holdout set with about `holdout_fraction` of each raw label's groups.

        A group with more than `holdout_fraction` of a label's rows always stays in the training set. A holdout row that
        equals a training row is dropped.
        """
        group_sizes = self.metadata.group_by("group", "raw_label").len().sort("group", "raw_label")
        groups = (
            group_sizes.with_columns(label_row_count=pl.col("len").sum().over("raw_label"))
            .group_by("group", maintain_order=True)
            .agg(
                rarest_label=pl.col("raw_label").get(pl.col("label_row_count").arg_min()),
                is_small=(pl.col("len") <= holdout_fraction * pl.col("label_row_count")).all(),
            )
            .with_columns(quota=(holdout_fraction * pl.len()).over("rarest_label").round())
        )
        holdout_groups = groups.filter("is_small").filter(
            pl.int_range(pl.len()).shuffle(seed).over("rarest_label") < pl.col("quota")
        )
        is_held_out = self.metadata["group"].is_in(holdout_groups["group"].implode()).to_numpy()
        fingerprints = pl.Series(compute_row_fingerprints(self.values))
        is_in_training = fingerprints.is_in(fingerprints.filter(~is_held_out).implode()).to_numpy()
        return self.filter_rows(~is_held_out), self.filter_rows(is_held_out & ~is_in_training)


def compute_row_fingerprints(values: NDArray[np.floating[Any]]) -> NDArray[np.uint64]:
    """Return a hash of each row that ignores low-order digits, which copies of a table round differently."""
    bits = (np.asarray(values, np.float32) + np.float32(0)).view(np.uint32)  # adding 0 turns -0 into 0
    bits += 1 << _ROUNDED_BITS - 1
    bits >>= _ROUNDED_BITS
    hash_coefficients = np.random.default_rng(0).integers(1 << 64, size=bits.shape[1], dtype=np.uint64)
    return np.einsum("ij,j->i", bits, hash_coefficients, dtype=np.uint64)
