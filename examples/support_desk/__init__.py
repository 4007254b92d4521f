"""A support desk of five agents on a SQLite shop. Models propose, and code decides. See README.md."""
