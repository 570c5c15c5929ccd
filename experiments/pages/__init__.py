"""What a person sees: the console, the figures and the report's page."""
