"""The distributions that the intended problem implies, computed by gpstudy's solvers."""
