"""The tables, figures and sections that show a FARS study."""
