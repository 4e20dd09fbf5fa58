"""Default values that the library, the commands and study files share."""

# The textbook problem. Task seeds depend on these, so changing one reseeds every study.
KERNEL = "matern32"
N = 40
LENGTHSCALE = 0.2
RHO = 1.3
SIGMA = 0.3

# For a user's table.
TABLE_KERNEL = "matern52"

# The largest gap between two posteriors that passes, in posterior standard deviations.
TOLERANCE = 0.01
