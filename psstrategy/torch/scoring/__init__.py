"""Models that score without a job: from a reader, or as plain PyTorch modules."""

from psstrategy.torch.scoring.attachment import attach_reader, pin_version
from psstrategy.torch.scoring.native import convert_to_native

__all__ = ["attach_reader", "convert_to_native", "pin_version"]
