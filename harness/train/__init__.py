"""The one training loop, and what it needs: networks, devices, checkpoints and scoring."""
