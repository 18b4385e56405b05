"""The layout watch and the namespace watch."""
