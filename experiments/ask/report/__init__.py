"""The sentences, figures and sections that show the result of `ask`."""
