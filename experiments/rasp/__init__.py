"""The studies of Melamed and Huang, "Identifying latent algorithms in Transformers via RASP"."""
