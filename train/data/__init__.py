"""Documents, token stores, and the stream of rows."""
