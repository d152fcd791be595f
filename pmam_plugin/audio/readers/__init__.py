"""Reading a file's samples, whatever its header says."""
