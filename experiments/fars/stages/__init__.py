"""The stages that fill the run folder of a FARS study, and what follows from them."""
