"""The report on a program, drawn from its tables alone."""
