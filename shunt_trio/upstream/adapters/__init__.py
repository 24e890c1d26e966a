"""Other providers' protocols, as pure translators: bytes in, bytes out."""
