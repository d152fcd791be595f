"""Augmentation, losses, and the Lightning modules for pretraining and fine-tuning."""
