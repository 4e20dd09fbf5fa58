"""Planning a study as independent tasks, running them, and assembling their results."""
