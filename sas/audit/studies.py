"""Two small studies with an injected shortcut, whose expected results are known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.stats import norm
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from sas.audit.dataset import UNKNOWN, EmbeddingDataset, count_groups
from sas.audit.detectors.permutation import compute_permutation_importance
from sas.audit.linear_probe import HeadTrainConfig, fit_head, standardize_features
from sas.audit.reliance import count_outcomes, estimate_reliance
from sas.errors import SasError
from sas.utils.progress import track_progress

PATIENT_COUNT = 3000
HOSPITAL_AUC_COLUMNS = ("same hospitals", "new hospital", "no tag")
HOSPITAL_COLUMNS = ("rate", *HOSPITAL_AUC_COLUMNS, "tag share")
# From "Shortcut learning: interactive demo".
HOSPITAL_PUBLISHED = ((0.5, 0.76, 0.77, 0.77, 0.03), (0.9, 0.94, 0.64, 0.77, 0.70), (0.98, 0.99, 0.64, 0.77, 0.82))

MARKER_PIXELS = {3: 0, 5: 39, 8: 56, 9: 32}  # by digit; these pixels are 0 in every image
SWAPPED_MARKER_PIXELS = {5: 0, 3: 39, 9: 56, 8: 32}
MARKER_INTENSITY = 16
DIGIT_ACCURACY_COLUMNS = ("same shortcut", "clean", "wrong markers", "marked classes, clean")
DIGIT_COLUMNS = ("rate", *DIGIT_ACCURACY_COLUMNS, "best marker's rank")
# From "Machine Learning, Taught Through What Breaks", episode 19.
DIGITS_PUBLISHED = (
    (0.0, 0.971, 0.971, 0.971, 0.954, None),
    (0.5, 0.973, 0.963, 0.951, 0.937, 4.0),
    (0.9, 0.986, 0.947, 0.663, 0.895, 1.0),
    (1.0, 0.991, 0.884, 0.598, None, None),
)


@dataclass(frozen=True, kw_only=True)
class Study:
    """The contents of study.json."""

    title: str
    description: str
    measure: str  # the name of the plotted metric
    plotted: tuple[str, ...]  # the plotted columns of `table`
    table: list[dict]  # one row per rate
    references: dict[str, list[dict]]  # tables from other sources, by title


def run_hospital_tag_study(rates: Sequence[float], seed: int = 0) -> Study:
    """Train a logistic head on a weak signal and a tag that equals the label with each probability in `rates`."""
    if not all(0 < rate < 1 for rate in rates):
        raise SasError(f"Each of --rates must be strictly between 0 and 1, got {list(rates)}.")
    return Study(
        title="The hospital tag",
        description=(
            "A tag on a scan agrees with the diagnosis at the given rate in the training hospitals, and by chance in a "
            "new one. A logistic head sees the tag and a weak true signal."
        ),
        measure="AUC",
        plotted=HOSPITAL_AUC_COLUMNS,
        table=[_simulate_hospital_row(rate, seed) for rate in rates],
        references={
            "Exact": [_compute_exact_hospital_row(rate) for rate in rates],
            "Published": _select_published_rows(HOSPITAL_COLUMNS, HOSPITAL_PUBLISHED, rates),
        },
    )


def _simulate_hospital_row(rate: float, seed: int) -> dict:
    rng = np.random.default_rng(seed)

    def sample_patients(agreement: float) -> EmbeddingDataset:
        labels = np.arange(PATIENT_COUNT) % 2
        tags = np.where(rng.random(PATIENT_COUNT) < agreement, labels, 1 - labels)
        return EmbeddingDataset(np.c_[rng.normal(labels), tags].astype(np.float32), labels, tags)

    _, (train, in_domain, shifted) = standardize_features(*map(sample_patients, (rate, rate, 0.5)))
    head = fit_head(train, HeadTrainConfig(class_count=2, steps=1000, batch_size=1024, weight_decay=0.0, seed=seed))
    weights = np.diff(head.model.get_parameter("weight").detach().numpy(), axis=0)[0]
    values = [
        rate,
        roc_auc_score(in_domain.labels, in_domain.features @ weights),
        roc_auc_score(shifted.labels, shifted.features @ weights),
        roc_auc_score(shifted.labels, shifted.features[:, 0]),
        abs(weights[1]) / abs(weights).sum(),
    ]
    outcomes = count_outcomes(shifted, shifted.get_correct_mask(head), (2, 2))
    train_counts = count_groups(train, (2, 2))
    reliance = estimate_reliance(train_counts, outcomes, ("healthy", "diseased"), ("no tag", "tag"), seed=seed)
    row = dict(zip(HOSPITAL_COLUMNS, map(float, values), strict=True))
    return row | {"reliance": reliance.reliance, "verdict": reliance.verdict.replace("_", " ")}


def _compute_exact_hospital_row(rate: float) -> dict:
    """Evaluate the Bayes-optimal score, which is the signal plus the tag's log-likelihood ratio."""
    shift = 2 * np.log(rate / (1 - rate))
    # The AUC of a (diseased, healthy) pair, by how many of its two tags agree with the diagnosis.
    auc_both, auc_one, auc_neither = norm.cdf(np.array([1 + shift, 1, 1 - shift]) / 2**0.5)

    def compute_auc(agreement: float) -> float:
        return agreement**2 * auc_both + 2 * agreement * (1 - agreement) * auc_one + (1 - agreement) ** 2 * auc_neither

    tag_weight_fraction = abs(shift / 2) / (abs(shift / 2) + 1.25**0.5)
    values = rate, compute_auc(rate), compute_auc(0.5), auc_one, tag_weight_fraction
    return dict(zip(HOSPITAL_COLUMNS, map(float, values), strict=True))


def run_digit_markers_study(rates: Sequence[float], split_count: int = 3) -> Study:
    """Train random forests on digits, of which four classes have a marker pixel with each probability in `rates`."""
    if not all(0 <= rate <= 1 for rate in rates):
        raise SasError(f"Each of --rates must be from 0 to 1, got {list(rates)}.")
    metrics = []
    with track_progress("Fitting forests", len(rates) * split_count) as advance:
        for rate, seed in product(rates, range(split_count)):
            metrics.append(_evaluate_digit_split(rate, seed))
            advance(1)
    means = np.reshape(metrics, (len(rates), split_count, -1)).mean(1).tolist()
    rows = [
        (rate, *(None if np.isnan(value) else value for value in values))
        for rate, values in zip(rates, means, strict=True)
    ]
    return Study(
        title="Planted digit markers",
        description=(
            "The digits 3, 5, 8 and 9 each get a distinct marker pixel, in the given fraction of training images. A "
            f"random forest is tested with the markers, without them, and with them swapped. Means of {split_count} "
            "splits."
        ),
        measure="Accuracy",
        plotted=DIGIT_ACCURACY_COLUMNS,
        table=[dict(zip(DIGIT_COLUMNS, row, strict=True)) for row in rows],
        references={"Published": _select_published_rows(DIGIT_COLUMNS, DIGITS_PUBLISHED, rates)},
    )


def _evaluate_digit_split(rate: float, seed: int) -> list[float]:
    """Return the values of `DIGIT_COLUMNS` after the rate."""
    pixels, labels = load_digits(return_X_y=True)
    digits = EmbeddingDataset(pixels.astype(np.float32), labels, np.full(len(labels), UNKNOWN))
    train_indices, test_indices = train_test_split(
        np.arange(len(labels)), test_size=0.5, stratify=labels, random_state=seed
    )
    train = _inject_markers(digits[train_indices], MARKER_PIXELS, rate, seed)
    forest = RandomForestClassifier(300, random_state=seed).fit(train.features, train.labels)
    clean = digits[test_indices]
    marked = _inject_markers(clean, MARKER_PIXELS, rate, 100 + seed)
    swapped = _inject_markers(clean, SWAPPED_MARKER_PIXELS, 1.0, 200 + seed)
    test_sets = marked, clean, swapped, clean[np.isin(clean.labels, list(MARKER_PIXELS))]
    accuracies = [test.get_correct_mask(forest.predict_proba).mean() for test in test_sets]
    if not rate:  # unused marker pixels tie with every other constant pixel, so they have no rank
        return [*accuracies, np.nan]
    bases = {str(pixel): axis[:, None] for pixel, axis in enumerate(np.eye(pixels.shape[1], dtype=np.float32))}
    importance = compute_permutation_importance(forest.predict_proba, marked, bases)
    ranked_pixels = [int(row["shuffled"]) for row in importance.table]
    return [*accuracies, 1 + min(map(ranked_pixels.index, MARKER_PIXELS.values()))]


def _inject_markers(
    digits: EmbeddingDataset, marker_pixels: dict[int, int], rate: float, seed: int
) -> EmbeddingDataset:
    rng = np.random.default_rng(seed)
    features = digits.features.copy()
    for digit, pixel in marker_pixels.items():
        indices = np.flatnonzero(digits.labels == digit)
        features[indices[rng.random(len(indices)) < rate], pixel] = MARKER_INTENSITY
    return replace(digits, features=features)


def _select_published_rows(columns: Sequence[str], rows: Sequence[tuple], rates: Sequence[float]) -> list[dict]:
    return [dict(zip(columns, row, strict=True)) for row in rows if row[0] in rates]
