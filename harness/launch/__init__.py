"""Runs a plan's jobs, on this machine or on SLURM, and tells how they are doing."""

QUIET_RANKS = ("TORCH_CPP_LOG_LEVEL", "ERROR")
"""Set before torch loads, this spares users DistributedDataParallel's advice on a flag that is not theirs to set."""
