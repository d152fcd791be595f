"""Pages and figures. A page is one file that needs no network."""
