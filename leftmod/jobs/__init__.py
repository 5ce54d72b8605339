"""One module for each public verb, and what those modules share."""
