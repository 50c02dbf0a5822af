"""Where pickles made by earlier releases look for `DDPLoggingData`."""

from torch_otel.model.ddp_data import DDPLoggingData, ddp_logging_data

__all__ = ["DDPLoggingData", "ddp_logging_data"]
