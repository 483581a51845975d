"""What to compute: the Problem type, element types and the readers of problem sources."""
