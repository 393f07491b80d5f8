"""A population of particles."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Particles:
    """Each array has a row for each particle."""

    labels: np.ndarray
    numbers: np.ndarray
    log_prior: np.ndarray
    log_likelihood: np.ndarray

    @classmethod
    def empty(cls, count: int, sites: int, dimension: int) -> "Particles":
        labels = np.zeros((count, sites), np.int64)
        return cls(labels, np.zeros((count, dimension)), np.zeros(count), np.zeros(count))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> "Particles":
        return Particles(*(x[rows] for x in vars(self).values()))

    def put(
        self, row: int, labels: np.ndarray, numbers: np.ndarray, densities: tuple[float, float]
    ) -> None:
        self.labels[row], self.numbers[row] = labels, numbers
        self.log_prior[row], self.log_likelihood[row] = densities


def diversity(rows: np.ndarray) -> float:
    """The share of the rows that are distinct."""
    return len({row.tobytes() for row in rows}) / len(rows)


def resample(weights: np.ndarray, count: int, uniform: float) -> np.ndarray:
    """Systematic resampling: the rows at evenly spaced levels of the cumulative weights."""
    cumulative = weights.cumsum()
    levels = (np.arange(count) + uniform) / count * cumulative[-1]
    return np.searchsorted(cumulative[:-1], levels, side="right")
