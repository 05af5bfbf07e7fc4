"""The coordinator. It holds no decryption key, no update and no model, and never imports torch."""
