"""Charts and tables as data, their pages, terminal output, and the output directory."""
