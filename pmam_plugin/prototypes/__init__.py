"""Prototype models, and the pseudo labels that they give."""
