"""Multinomial logistic regression with balanced class weights and an L2 penalty."""

import numpy as np
import scipy
import torch

# With more classes, scikit-learn's unpreconditioned L-BFGS would take most of a run's time.
MAX_SKLEARN_CLASS_COUNT = 200
MAX_ITERATION_COUNT = 1000
LOSS_TOLERANCE = 1e-7  # the relative decrease per iteration at which the fit stops; near the resolution of fp32
CHUNK_LOGIT_COUNT = 2**17  # the logits of one chunk fit in the CPU cache
MIN_LOG_PROBABILITY = -40.0  # avoids subnormal numbers, which are slow


def fit_logistic_regression(features: np.ndarray, labels: np.ndarray, regularization: float) -> np.ndarray:
    """Return the coefficients, shape (class_count, dimension). The intercepts are fitted without a penalty.

    Args:
        features: Centered features, shape (sample_count, dimension).
        labels: Shape (sample_count,), with every class present.
        regularization: The weight of the L2 penalty relative to the summed cross-entropy.
    """
    if labels.max() >= MAX_SKLEARN_CLASS_COUNT:
        return fit_preconditioned(features, labels, regularization)
    from sklearn.linear_model import LogisticRegression

    regression = LogisticRegression(alpha=regularization, class_weight="balanced", max_iter=MAX_ITERATION_COUNT)
    coefficients = regression.fit(features, labels).coef_
    if len(coefficients) == 1:  # a binary regression has one row, for the difference between the two classes
        return np.concatenate([-coefficients, coefficients]) / 2
    return coefficients


def fit_preconditioned(features: np.ndarray, labels: np.ndarray, regularization: float) -> np.ndarray:
    """Minimize the same loss by L-BFGS, in coordinates where its Hessian at zero is about the identity."""
    class_sizes = np.bincount(labels)
    class_count = len(class_sizes)
    sample_weights = len(labels) / (class_count * class_sizes[labels])
    variances, eigenvectors = np.linalg.eigh((features.T * sample_weights) @ features / class_count)
    scales = (variances.clip(min=0) + regularization) ** -0.5
    # The last column belongs to the intercepts.
    intercept_column = np.full(len(labels), (len(labels) / class_count) ** -0.5)
    inputs = torch.from_numpy(np.column_stack([features @ (eigenvectors * scales), intercept_column])).float()
    penalties = np.append(regularization * scales**2, 0)
    chunk_size = max(256, CHUNK_LOGIT_COUNT // class_count)
    tensors = inputs, torch.from_numpy(labels).long()[:, None], torch.from_numpy(sample_weights).float()[:, None]
    chunks = list(zip(*(tensor.split(chunk_size) for tensor in tensors), strict=True))

    def compute_loss_and_gradient(flat_parameters: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = flat_parameters.reshape(class_count, -1)
        loss = (penalties * parameters**2).sum() / 2
        coefficients = torch.from_numpy(parameters).float()
        gradient = torch.zeros_like(coefficients)
        for chunk_inputs, chunk_labels, weights in chunks:
            log_probabilities = (chunk_inputs @ coefficients.T).log_softmax(dim=1)
            loss -= (weights * log_probabilities.gather(1, chunk_labels)).double().sum().item()
            errors = log_probabilities.clamp_(min=MIN_LOG_PROBABILITY).exp_()
            errors.scatter_add_(1, chunk_labels, -torch.ones_like(weights))
            gradient.addmm_(errors.T, weights * chunk_inputs)
        return loss, (gradient.numpy() + penalties * parameters).ravel()

    result = scipy.optimize.minimize(
        compute_loss_and_gradient,
        np.zeros(class_count * len(penalties)),
        method="L-BFGS-B",
        jac=True,
        options={"maxiter": MAX_ITERATION_COUNT, "ftol": LOSS_TOLERANCE},
    )
    return result.x.reshape(class_count, -1)[:, :-1] @ (eigenvectors * scales).T
