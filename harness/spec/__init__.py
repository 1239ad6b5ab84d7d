"""What a run is: its protocol, recipe, class order and identity. Nothing here imports torch."""
