"""ZCA whitening of a layer's inputs, fitted on public rows."""

import torch
from torch import Tensor, nn


class Whitening:
    """Computes z = [matrix·(h − mean), bias_scale]. If `ridge` is None, z = [h, bias_scale].

    The ZCA matrix is symmetric, so it does not depend on the signs or the order of the eigenvectors, and the SOC and
    every gateway compute the same one.
    """

    def __init__(self, public_inputs: Tensor, ridge: float | None, bias_scale: float) -> None:
        self._is_identity, self._bias_scale, width = ridge is None, bias_scale, public_inputs.shape[1]
        self._matrix = torch.eye(width + 1, width)  # the last row is zero, for the constant
        self._offset = torch.cat([torch.zeros(width), torch.tensor([bias_scale])])
        if ridge is not None and len(public_inputs):
            eigenvalues, eigenvectors = torch.linalg.eigh(torch.atleast_2d(public_inputs.double().T.cov(correction=0)))
            self._matrix[:-1] = (
                eigenvectors * (eigenvalues + ridge * eigenvalues.mean() + 1e-6).rsqrt()
            ) @ eigenvectors.T
            self._offset -= self._matrix @ public_inputs.mean(0)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._is_identity:
            return nn.functional.pad(inputs, (0, 1), value=self._bias_scale)
        return torch.addmm(self._offset, inputs, self._matrix.T)

    def inverse_transform(self, whitened: Tensor) -> Tensor:
        """Return h, given z without its constant column."""
        return torch.linalg.solve(self._matrix[:-1], (whitened - self._offset[:-1]).T).T

    def to_linear_parameters(self, delta: Tensor) -> tuple[Tensor, Tensor]:
        """Convert `delta`, a weight matrix over z, to the equivalent weight and bias over h."""
        return delta[:, :-1] if self._is_identity else delta @ self._matrix, delta @ self._offset
