"""Storage of a study's results and checkpoints."""
