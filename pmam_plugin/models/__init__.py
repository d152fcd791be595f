"""Networks, as plain modules. B batch, N samples, M mel frames, S backbone steps, T frames, D width, C classes."""
