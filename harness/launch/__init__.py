"""Runs a plan's jobs, on this machine or on SLURM, and tells how they are doing."""
