"""Fitting and predicting on a Dask cluster. Each worker uses its own device."""

from gpuforest.dask.fitting import fit
from gpuforest.dask.predicting import predict

__all__ = ["fit", "predict"]
