"""Every speed-up. The models compute the same without them, and `switch.speedups(False)` turns them all off."""
