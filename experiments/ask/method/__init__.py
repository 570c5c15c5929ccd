"""The method for one label a text: at every layer, position and part, scored on an answer."""
