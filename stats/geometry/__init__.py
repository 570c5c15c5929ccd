"""How representations are arranged: distances, RSA, CKA, CCA and entropy."""
