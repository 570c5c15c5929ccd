"""Models that do not come from Hugging Face: a user's own module, or one of our decoders."""
