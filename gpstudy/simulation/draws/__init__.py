"""Prior draws, posterior draws and Monte Carlo losses."""
