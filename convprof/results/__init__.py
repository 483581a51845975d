"""What was measured: cases, the run format and what follows from them."""
