"""Data only: protocol files, class orders and published numbers."""
