"""Finding audio files, decoding them, the cache of converted audio, and frame arithmetic."""
