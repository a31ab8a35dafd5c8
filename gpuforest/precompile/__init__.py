"""Ahead-of-time compilation: small calls that run in other processes to fill the compile cache."""
