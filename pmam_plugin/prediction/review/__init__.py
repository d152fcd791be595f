"""`pmam review` and `pmam calibrate`: a person judges a sample of the detections, which tells how many are right."""
