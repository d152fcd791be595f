"""Making a corpus: from recordings and their labels, from isolated sounds, or by download."""
