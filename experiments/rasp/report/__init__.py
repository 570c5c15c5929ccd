"""The tables, figures and sections that show a RASP-L study."""
