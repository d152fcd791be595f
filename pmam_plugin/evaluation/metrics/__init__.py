"""PSDS, event mAP, F1 and mpAUC, and their intervals."""
