"""The charter and its settings, and the TOML files that hold them."""
