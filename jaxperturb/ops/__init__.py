"""Array operations, and the only code that knows one device from another."""
