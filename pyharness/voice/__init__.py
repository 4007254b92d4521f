"""Text on its way to and from a caller: sentences to speak, and personal data to mask."""
