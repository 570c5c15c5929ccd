"""What a model and each fast path must show before they are trusted."""
