"""Turn a RASP-L program into the weights of a decoder, whose variables are then known."""
