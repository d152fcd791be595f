"""Every speed-up. The models compute the same without them."""
