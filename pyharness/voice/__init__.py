"""Text on its way to and from a caller: sentences to speak, and personal data to mask."""

from pyharness.voice.chunker import SentenceChunker, sentences
from pyharness.voice.masking import mask_personal_data

__all__ = ["SentenceChunker", "mask_personal_data", "sentences"]
