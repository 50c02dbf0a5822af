"""Where the earliest pickles look for `DDPLoggingData`."""

from torch_otel.model.ddp_data import DDPLoggingData

__all__ = ["DDPLoggingData"]
