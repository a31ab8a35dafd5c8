"""Saving and loading a fitted state. docs/development/file-format.md describes the format."""
