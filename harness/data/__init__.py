"""Images: their sources, their augmentation and the exemplar memory."""
