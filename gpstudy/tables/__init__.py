"""Reading a user's table file: the file is split into cells, which are parsed as typed columns."""
