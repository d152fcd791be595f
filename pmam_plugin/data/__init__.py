"""What a trainer draws: clips, mixtures and batches."""
