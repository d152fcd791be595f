"""Audio, label tables, the corpus that they make up, and batches drawn from it."""
