"""Replaying tinygrad functions, and exporting them as captures."""
