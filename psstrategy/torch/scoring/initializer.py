"""The initial rows of unseen ids in PyTorch operators, so that an exported graph can compute them.

This restates `kernels.hashing.write_initial_values`, and the tests compare the two.
"""

import torch

from psstrategy.kernels import table_layout as layout
from psstrategy.tables import Initializer

_LOW_32_BITS = 0xFFFFFFFF


class InitialRowGenerator(torch.nn.Module):
    """Maps int64 ids of any shape to float32 rows."""

    def __init__(self, initializer: Initializer, dim: int) -> None:
        super().__init__()
        self._stream_key, self._dim = initializer.stream_key or 0, dim
        self._kernel_parameters = initializer.compute_kernel_parameters().tolist()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        parameters = self._kernel_parameters
        uniform = _generate_uniform(_hash_ids(ids ^ self._stream_key), self._dim)
        uniform = uniform * parameters[layout.INIT_RADIUS] + parameters[layout.INIT_CENTER]
        values = uniform * parameters[layout.INIT_SCALE]
        if parameters[layout.INIT_IS_NORMAL]:
            values = values * _compute_quantile_ratio(uniform)
        values = values + parameters[layout.INIT_OFFSET]
        return values.clamp(parameters[layout.INIT_MIN], parameters[layout.INIT_MAX])


def _hash_ids(bits: torch.Tensor) -> torch.Tensor:
    for shift, multiplier in zip(layout.HASH_SHIFTS, (*layout.HASH_MULTIPLIERS, 1), strict=True):
        signed_multiplier = (multiplier + 2**63) % 2**64 - 2**63
        bits = (bits ^ (bits >> shift & (1 << 64 - shift) - 1)) * signed_multiplier
    return bits


def _generate_uniform(seeds: torch.Tensor, dim: int) -> torch.Tensor:
    seeds, columns = seeds.unsqueeze(-1), torch.arange(dim, device=seeds.device)
    bits = seeds + columns * layout.COLUMN_MULTIPLIER & _LOW_32_BITS
    bits = (bits ^ bits >> 16) * layout.MIXING_MULTIPLIERS[0] + (seeds >> 32) & _LOW_32_BITS
    bits = (bits ^ bits >> 13) * layout.MIXING_MULTIPLIERS[1]
    return (bits << 32 >> 39 | 1).float() * 2.0**-24


def _compute_quantile_ratio(uniform: torch.Tensor) -> torch.Tensor:
    complement = (1 - uniform) * (1 + uniform)
    exponent = complement.log2().floor()
    fraction = complement / exponent.exp2() - 1
    neg_log = _evaluate_polynomial(layout.NEG_LOG2_COEFFICIENTS, fraction) - exponent
    return _evaluate_polynomial(layout.QUANTILE_COEFFICIENTS, neg_log).sqrt()


def _evaluate_polynomial(coefficients: tuple[float, ...], argument: torch.Tensor) -> torch.Tensor:
    total = torch.zeros_like(argument)
    for coefficient in reversed(coefficients):
        total = total * argument + coefficient
    return total
