"""SpRAy (Lapuschkin et al., 2019): cluster each class's heatmaps, and test for saliency at the image border."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse.csgraph import laplacian
from sklearn.cluster import KMeans
from sklearn.neighbors import kneighbors_graph

from sas.audit.dataset import NotApplicableError, Predictor, group_indices
from sas.audit.detectors.base import DetectorContext, DetectorResult, compute_confidence_lower_bound, compute_log_odds
from sas.audit.masks import build_box_mask, fill_masks

MIN_IMAGE_COUNT = 4  # per class, and per flagged cluster
MIN_CLUSTER_FRACTION = 0.05
MIN_SALIENCY_RATIO = 2.0  # a region's fraction of the saliency, divided by its fraction of the area
MAX_CLUSTER_COUNT = 8
MAX_NEIGHBOR_COUNT = 10
EXAMPLE_COUNT = 3


def detect_border_saliency(context: DetectorContext) -> DetectorResult:
    config = context.config
    indices, images, labels = context.sample_test_images(config.pixels.heatmaps, "Computing heatmaps of")
    heatmaps = compute_occlusion_heatmaps(
        context.classify_images, images, labels, context.fill_color, config.pixels.grid
    )
    sample_names = [context.inputs.sample_names[index] for index in indices]
    return analyze_heatmaps(heatmaps, labels, context.inputs.class_names, sample_names, config.seed)


def compute_occlusion_heatmaps(
    classify: Predictor, images: np.ndarray, labels: np.ndarray, fill_color: np.ndarray, grid_size: int = 7
) -> np.ndarray:
    """Measure how much the margin of each image's label falls when each grid cell is occluded.

    Args:
        classify: Maps images to logits.
        images: uint8, shape (image_count, size, size, 3).
        labels: The class to explain for each image.
        fill_color: The RGB color of occluded pixels.
        grid_size: Cells per side.

    Returns:
        Nonnegative heatmaps that each sum to 1, shape (image_count, grid_size, grid_size).
    """
    cell_masks = [
        build_box_mask(
            (left / grid_size, top / grid_size, (left + 1) / grid_size, (top + 1) / grid_size), len(images[0])
        )
        for top, left in np.ndindex(grid_size, grid_size)
    ]
    masks = np.stack([np.zeros_like(cell_masks[0]), *cell_masks])
    heatmaps = []
    for image, label in zip(images, labels, strict=True):
        margins = compute_log_odds(classify(fill_masks(image, masks, fill_color)), np.full(len(masks), label))
        drops = np.maximum(margins[0] - margins[1:], 0).reshape(grid_size, grid_size)
        heatmaps.append(drops / drops.sum() if drops.any() else np.full_like(drops, 1 / drops.size))
    return np.stack(heatmaps)


def analyze_heatmaps(
    heatmaps: np.ndarray, labels: np.ndarray, class_names: Sequence[str], sample_names: Sequence[str], seed: int = 0
) -> DetectorResult:
    """Test each cluster of heatmaps, and each whole class, since a shortcut in all its images forms no cluster.

    Args:
        heatmaps: The result of `compute_occlusion_heatmaps`.
        labels: Class indices, shape (image_count,).
        class_names: One name per class index.
        sample_names: One name per image.
        seed: Seeds the clustering.
    """
    indices_by_class = [indices for indices in group_indices(labels) if len(indices) >= MIN_IMAGE_COUNT]
    if not indices_by_class:
        raise NotApplicableError(f"It requires a class with {MIN_IMAGE_COUNT} held-out images.")
    regions = _build_border_regions(heatmaps.shape[1])
    table: list[dict[str, Any]] = []
    for class_indices in indices_by_class:
        subsets = {"all": class_indices}
        if len(class_indices) >= 2 * MIN_IMAGE_COUNT:
            clusters = group_indices(_cluster_spectrally(heatmaps[class_indices].reshape(len(class_indices), -1), seed))
            subsets |= {str(number): class_indices[cluster] for number, cluster in enumerate(clusters, start=1)}
        for cluster_name, indices in subsets.items():
            ratios = {name: heatmaps[indices][:, mask].sum(1) / mask.mean() for name, mask in regions.items()}
            is_large = len(indices) >= max(MIN_IMAGE_COUNT, MIN_CLUSTER_FRACTION * len(class_indices))
            salient_regions = [
                name
                for name, values in ratios.items()
                if is_large and values.mean() >= MIN_SALIENCY_RATIO and compute_confidence_lower_bound(values) > 1
            ]
            region = max(salient_regions or ratios, key=lambda name: ratios[name].mean())
            class_name = class_names[labels.item(indices[0])]
            mean_heatmap = heatmaps.take(indices, axis=0).mean(0)
            table.append(
                {
                    "class": class_name,
                    "cluster": cluster_name,
                    "photos": len(indices),
                    "heatmap": mean_heatmap.round(4).tolist(),
                    "region": region,
                    "heat_over_area": float(ratios[region].mean()),
                    "examples": [sample_names[index] for index in indices[:EXAMPLE_COUNT]],
                    "flagged": bool(salient_regions),
                }
            )
    if flagged := dict.fromkeys(f"'{row['class']}' on the {row['region']}" for row in table if row["flagged"]):
        return DetectorResult(True, f"Saliency concentrates at the border: {', '.join(flagged)}.", table)
    return DetectorResult(False, "No class or cluster of heatmaps concentrates on a corner or an edge.", table)


def _cluster_spectrally(points: np.ndarray, seed: int) -> np.ndarray:
    """Return cluster ids. The largest eigengap of the nearest-neighbor graph sets the number of clusters."""
    graph = kneighbors_graph(points, min(MAX_NEIGHBOR_COUNT, len(points) // 3)).toarray()
    eigenvalues, eigenvectors = np.linalg.eigh(laplacian(np.maximum(graph, graph.T), normed=True))
    cluster_count = 2 + int(np.diff(eigenvalues)[1 : min(MAX_CLUSTER_COUNT, len(points) // 2)].argmax())
    return KMeans(cluster_count, n_init=10, random_state=seed).fit_predict(eigenvectors[:, :cluster_count])


def _build_border_regions(grid_size: int) -> dict[str, np.ndarray]:
    rows, columns = np.indices((grid_size, grid_size))
    row_masks = {"top": rows == 0, "bottom": rows == grid_size - 1}
    column_masks = {"left": columns == 0, "right": columns == grid_size - 1}
    corners = {
        f"{row_name} {column_name} corner": row_mask & column_mask
        for row_name, row_mask in row_masks.items()
        for column_name, column_mask in column_masks.items()
    }
    return corners | {f"{name} edge": mask for name, mask in (row_masks | column_masks).items()}
