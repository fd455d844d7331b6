"""Arrays in, arrays out. Knows no model and no file."""
