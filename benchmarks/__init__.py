"""Benchmarks of gpstudy against baselines measured in the same run. Run them with `make bench`."""
