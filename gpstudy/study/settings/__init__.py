"""The study file, its validation, and the settings and cases that its sweeps expand to."""
