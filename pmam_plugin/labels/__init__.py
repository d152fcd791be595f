"""Events, class names, and label files as people and programs save them."""
