"""Constraints on a branch, and programs that see all branches."""
