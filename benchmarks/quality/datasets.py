"""Three prediction tasks from a MovieLens directory with `ratings.csv` and `movies.csv`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import psstrategy as ps

HISTORY_LENGTH = 8
TRAIN_FRACTION = 0.9


class Dataset(NamedTuple):
    """The first `train_count` samples are for training, and the others for testing."""

    ids: np.ndarray  # [sample, field]
    labels: np.ndarray

    @property
    def train_count(self) -> int:
        return int(TRAIN_FRACTION * len(self.labels))


def load_clicks(directory: Path) -> Dataset:
    """Rated (user, film) pairs, and as many pairs with shuffled films, in five fields."""
    ratings = pd.read_csv(directory / "ratings.csv")
    movies = pd.read_csv(directory / "movies.csv", index_col="movieId")
    movies["release_year"] = movies.pop("title").str.extract(r"\((\d{4})\)")[0]
    years = pd.to_datetime(ratings.timestamp, unit="s").dt.year
    positives = ratings[["userId", "movieId"]].assign(year=years, label=1.0)
    shuffled_films = np.random.default_rng(0).permutation(positives.movieId)
    samples = pd.concat([positives, positives.assign(label=0.0, movieId=shuffled_films)])
    return _encode_samples(samples.join(movies, on="movieId"))


def load_ratings(directory: Path) -> Dataset:
    """(user, film) pairs, labelled with the rating minus the mean rating."""
    ratings = pd.read_csv(directory / "ratings.csv")
    labels = ratings.rating - ratings.rating.mean()
    return _encode_samples(ratings[["userId", "movieId"]].assign(label=labels))


def load_sequences(directory: Path) -> Dataset:
    """A user's last films, then a candidate: the next film, or another sample's next film."""
    ratings = pd.read_csv(directory / "ratings.csv").sort_values(["userId", "timestamp", "movieId"])
    films = ratings.groupby("userId").movieId
    windows = pd.concat([films.shift(lag) for lag in range(HISTORY_LENGTH, -1, -1)], axis=1)
    positives = windows.dropna().to_numpy(np.int64)
    generator = np.random.default_rng(0)
    positives = generator.permutation(positives)
    negatives = positives.copy()
    # Each split shuffles its own candidates, so a film's label counts reveal nothing of the other.
    for split in np.split(negatives, [int(TRAIN_FRACTION * len(negatives))]):
        split[:, -1] = generator.permutation(split[:, -1])
    ids = np.stack([positives, negatives], axis=1).reshape(-1, HISTORY_LENGTH + 1)
    return Dataset(ids, np.tile(np.float32([1, 0]), len(positives)))


def _encode_samples(samples: pd.DataFrame) -> Dataset:
    samples = samples.sample(frac=1, random_state=0)
    labels = samples.pop("label").to_numpy(np.float32)
    return Dataset(ps.hash_ids(samples, column=samples.columns), labels)
