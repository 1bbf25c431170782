"""Undoing what keeps a model's outputs and hides its weights, by comparing its tensors with a reference's."""

from holdback.attacks.align.alignment import Alignment, align

__all__ = ["Alignment", "align"]
