"""The one table of what the axes of each weight mean."""
