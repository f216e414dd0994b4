"""`cachelayer warm`: reading sitemaps, and requesting their pages as a browser would."""
