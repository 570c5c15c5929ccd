"""The paper's protocol and our controls, on the engine."""
