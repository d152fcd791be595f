"""`pmam predict`: many recordings into one folder of results."""
