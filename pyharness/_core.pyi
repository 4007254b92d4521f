"""The typed face of the Rust extension."""

__version__: str

# Transitions and the record of a run

# Events, seals and the store

# The model's stream

# Loop detection

# Graph state
