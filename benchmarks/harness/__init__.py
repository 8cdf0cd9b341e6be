"""Defines rows and contestants, runs them in processes of their own, and reports the results."""
